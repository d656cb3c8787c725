name: batch_norm  # in eval mode
shape: 4x256x56x56  # NxCx...: ResNet-50's first stage
eps: 1.0e-5
channels_last: false  # x and the result have their channels as the last axis
