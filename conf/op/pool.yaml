name: pool
shape: 4x64x112x112  # NxCx..., with 1 to 3 axes of pixels: ResNet-50's first pooling
kind: max  # or avg
size: 3  # of a window; this and the next three are one number, or a list with one for each axis
stride: 2  # null is the size
padding: 1
dilation: 1
ceil_mode: false
count_include_pad: true
divisor_override: null
adaptive: false  # the size is then the output's, and the six keys after it are unused
channels_last: false  # x and the result have their channels as the last axis
