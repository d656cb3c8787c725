name: conv_transpose
shape: 1x128x32x32  # NxCxW, NxCxHxW or NxCxDxHxW, also with channels_last: the last step up of a small U-Net
out_channels: 64
kernel: 2  # this and the next four are one number, or a list with one for each spatial axis
stride: 2
padding: 0
output_padding: 0
dilation: 1
groups: 1
has_bias: true
channels_last: false  # true: x and the result are N x pixels x C
