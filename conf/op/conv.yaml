name: conv
shape: 1x128x28x28  # NxCxW, NxCxHxW or NxCxDxHxW, also with channels_last: a 3x3 layer of ResNet-50
out_channels: 128
kernel: 3  # this and the next three are one number, or a list with one for each spatial axis
stride: 1
padding: 1  # or a list of all the starts and then all the ends
dilation: 1
groups: 1
has_bias: true
channels_last: false  # true: x and the result are N x pixels x C
