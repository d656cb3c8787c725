name: file
path: null  # a file in KernelBench's format: Model, get_inputs() and get_init_inputs(); for `optimize`, also a folder of them
sizes: null  # module-level sizes to override, such as '+op.sizes={batch_size:16}'
varying: null  # module-level sizes at whose other values your kernel is checked too, such as 'op.varying=[dim]'
budget: 4  # the most C++ candidates, unless family.budget is given; a problem's calls are long, so each costs seconds
