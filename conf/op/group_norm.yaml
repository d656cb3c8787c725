name: group_norm
shape: 1x320x64x64  # NxCx...: the first block of Stable Diffusion's U-Net
groups: 32
eps: 1.0e-5
affine: true  # it has a weight and a bias
channels_last: false  # x and the result have their channels as the last axis
