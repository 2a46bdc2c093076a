"""The run's README.md. It may be published, so it holds nothing of the data, and no local path."""

import os
from collections.abc import Mapping
from typing import Any

from strop.training.description import as_yaml

_RESULTS = {
    "steps": ("Steps", ","),
    "tokens": ("Tokens", ","),
    "loss": ("Loss of the last step", ".4f"),
    "eval_loss_before": ("Held-out loss before", ".4f"),
    "eval_loss": ("Held-out loss after", ".4f"),
    "tokens_per_second": ("Tokens a second", ",.0f"),
    "device": ("Device", ""),
}


def model_card(base: str, options: Mapping[str, Any], summary: Mapping[str, Any] | None) -> str:
    on_hub = not os.path.isabs(base)
    header = {"base_model": base if on_hub else None, "library_name": "peft", "pipeline_tag": "text-generation"}
    results = "Training has not finished. The adapter is that of the newest checkpoint."
    if summary:
        rows = [f"| {name} | {summary[key]:{form}} |" for key, (name, form) in _RESULTS.items() if summary[key]]
        results = "\n".join(["| | |", "|---|---|", *rows])
    return f"""---
{as_yaml(header | {"tags": ["lora", "strop"]})}---

# A LoRA adapter for {f"`{base}`" if on_hub else "a local model"}

Trained with strop. PEFT loads this folder as it stands. Use the tokenizer and chat template that are in it, and stop at
the tokens in `generation_config.json`.

## Results

{results}

## Job

```yaml
{as_yaml(options)}```
"""
