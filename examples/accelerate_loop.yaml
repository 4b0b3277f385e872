distributed_type: "NO"
num_processes: 1
mixed_precision: "no"

# This block is the whole switch. Left empty, it offloads optimizer state, and the rest as needed.
trainstream_config:
  activations: auto
  weights: auto
