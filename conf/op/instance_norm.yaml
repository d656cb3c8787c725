name: instance_norm
shape: 1x256x64x64  # NxCx...: a residual block of CycleGAN's generator
eps: 1.0e-5
affine: false  # it has a weight and a bias
channels_last: false  # x and the result have their channels as the last axis
