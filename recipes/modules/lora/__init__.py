"""Low-rank adapters in plain PyTorch, which compute what peft's do and share its files.

add_lora(model, ["q_proj", "v_proj"], rank=8, alpha=16)
...  # train the parameters that require a gradient
save_adapter(model, "adapter")
"""

from .adapting import add_lora, merge_lora, remove_lora
from .files import load_adapter, save_adapter
from .layer import LoraLinear

__all__ = ["LoraLinear", "add_lora", "load_adapter", "merge_lora", "remove_lora", "save_adapter"]
