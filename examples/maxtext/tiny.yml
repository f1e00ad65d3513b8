# What the two tiny models share.
base_config: base.yml
run_name: moeway

# Nothing is fetched, reported or saved.
hardware: cpu
skip_jax_distributed_system: true
dataset_type: synthetic
enable_checkpointing: false
enable_tensorboard: false
use_vertex_tensorboard: false
enable_goodput_recording: false
monitor_goodput: false
managed_mldiagnostics: false
jax_cache_dir: ""
log_config: false

ici_fsdp_parallelism: 2
ici_tensor_parallelism: 2
ici_expert_parallelism: 2
sharding_tolerance: 1.0  # The norms and the routers are a large share of so small a model.

sparse_matmul: false
attention: dot_product
dtype: float32
per_device_batch_size: 1
max_target_length: 32
steps: 8
learning_rate: 3.0e-3
warmup_steps_fraction: 0.0
load_balance_loss_weight: 0.01

override_model_config: true
