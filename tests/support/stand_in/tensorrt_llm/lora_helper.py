from dataclasses import dataclass, field


@dataclass(kw_only=True, slots=True)
class LoraConfig:
    lora_dir: list[str] = field(default_factory=list)
    lora_target_modules: list[str] = field(default_factory=list)
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None
