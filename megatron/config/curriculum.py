"""The sequence-length curriculum: early steps train on the beginnings of their samples."""

import math
from typing import Literal

from megatron.config.section import Count, Positive, Section


class CurriculumSchedule(Section):
    """How the length grows."""

    total_curriculum_step: Count | None = None
    """The step at which the sequence length reaches `max_difficulty`."""
    difficulty_step: Count = 8
    """The sequence length is rounded down to a multiple of this."""
    root_degree: Positive = 2
    """For `fixed_root`: the sequence length grows as this root of the step."""
    difficulty: tuple[Count, ...] = ()
    """For `fixed_discrete`: the sequence length of each stage."""
    max_step: tuple[Count, ...] = ()
    """For `fixed_discrete`: the last step of each stage except the final one."""


class Curriculum(Section):
    """A sequence length that grows with the step."""

    enabled: bool = False
    """Enable the curriculum."""
    curriculum_type: Literal["seqlen"] = "seqlen"
    """The quantity that grows. Only the sequence length is supported."""
    min_difficulty: Count = 64
    """The initial sequence length."""
    max_difficulty: Count | None = None
    """The final sequence length. By default `seq_length`."""
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete"] = "fixed_linear"
    """How the sequence length grows: linearly, as a root of the step, or in listed stages."""
    schedule_config: CurriculumSchedule = CurriculumSchedule()
    """The parameters of the curriculum's schedule."""

    def length_at(self, step: int, seq_length: int) -> int:
        """Steps count from 1."""
        numbers, largest = self.schedule_config, min(self.max_difficulty or seq_length, seq_length)
        if self.schedule_type == "fixed_discrete":
            return min(numbers.difficulty[sum(step > last for last in numbers.max_step)], seq_length)
        assert numbers.total_curriculum_step is not None
        degree = numbers.root_degree if self.schedule_type == "fixed_root" else 1
        grown = (step / numbers.total_curriculum_step) ** (1 / degree)
        length = math.floor(grown * (largest - self.min_difficulty) + self.min_difficulty)
        return min(max(length - length % numbers.difficulty_step, numbers.difficulty_step), largest)

    def unread_after(self, steps: int, seq_length: int) -> int:
        """How many positions of one sample a step the first so many steps have left out."""
        numbers = self.schedule_config
        growing = min(steps, max(numbers.total_curriculum_step or 0, *numbers.max_step, 0))
        settled = (steps - growing) * self.length_at(steps, seq_length)
        return steps * seq_length - settled - sum(self.length_at(step, seq_length) for step in range(1, growing + 1))
