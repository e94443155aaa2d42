# The default on a GPU.
_BASE_: Base-Finetune.yaml
