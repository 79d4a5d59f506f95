"""Using a trained model."""

from typing import Annotated, Literal

from pydantic import Field

from megatron.config.section import Count, Fraction, NonNegative, Section, Step

MOST_SAMPLES = 10_000_000


class GenerationConfig(Section):
    """Generation"""

    text_gen_type: Literal["unconditional", "input-file", "interactive", "precompute"] | None = None
    """Where prompts come from. `precompute` writes [a reference's log-probabilities](preferences.md#the-reference)."""
    apply_chat_template: bool = False
    """Give each prompt to the model as a user's message, in its chat template."""
    system_prompt: str | None = None
    """The system message that comes before it."""
    prompt_line_break: bool | None = None
    """End each prompt with a line break. By default, if the model was [tuned that way](generation.md#tuned-models)."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token, unless `top_k`, `top_p` or `min_p` is set."""
    top_k: Step = 0
    """Sample among this many likeliest tokens. 0 is no limit."""
    top_p: Fraction = 0.0
    """Sample among the likeliest tokens that hold this much probability. 0 is no limit."""
    min_p: Fraction = 0.0
    """Sample among the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Above 1, makes tokens that are already in the prompt or the sample less likely."""
    maximum_tokens: Count = 64
    """The most tokens to generate per sample."""
    num_samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    """Samples to generate without a prompt, at most 10,000,000."""
    prompt_end: str = "\n"
    """What separates prompts that are typed, or in a plain text file."""
    sample_input_file: str | None = None
    """The [file of prompts](generation.md#a-file-of-prompts): records, or plain text."""
    sample_output_file: str = "samples.txt"
    """Where samples are written, as JSON lines. [No file is lost](generation.md#the-output-file) to them."""
    recompute: bool = False
    """Generate without the KV cache."""


class EvaluationConfig(Section):
    """Evaluation"""

    eval_tasks: tuple[str, ...] | None = None
    """Tasks of lm-evaluation-harness: their names, or their YAML files."""
    eval_tasks_interval: Count | None = None
    """Steps between [scores on those tasks while training](experiments.md#scores-while-training)."""
    eval_tasks_limit: Count | None = None
    """Score only this many examples of each task."""
    eval_num_fewshot: Step | None = None
    """Examples in each prompt. By default the task's own number."""
    eval_results_prefix: str = ""
    """Start of the results file's name."""

    @property
    def task_names(self) -> list[str]:
        return [name for given in self.eval_tasks or () for name in given.split(",") if name]
