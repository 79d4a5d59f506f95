"""The keys of text generation and of evaluation with lm-evaluation-harness."""

from typing import Annotated, Literal

from pydantic import Field

from megatron.config.schema.base import (
    ActiveWhen,
    Affects,
    Count,
    Fraction,
    IgnoredBy,
    NonNegative,
    PathKind,
    ReadBy,
    Section,
    Step,
)

MAX_SAMPLES = 10_000_000


def _with_prompt_source(source: str) -> ActiveWhen:
    return ActiveWhen(
        lambda keys: keys.prompt_source == source, lambda keys: f"`text_gen_type` is {keys.prompt_source}"
    )


_WITH_CHAT_TEMPLATE = ActiveWhen(lambda keys: keys.apply_chat_template, "`apply_chat_template` is off")


class GenerationConfig(Section):
    """Generation"""

    shared_markers = (Affects.NOTHING,)

    text_gen_type: Annotated[
        Literal["unconditional", "input-file", "interactive", "precompute"] | None, ReadBy.PRECOMPUTE, IgnoredBy.CHAT
    ] = None
    """Where the prompts come from. `precompute` writes [the reference model's
    log-probabilities](preferences.md#the-reference) instead of generating text."""
    apply_chat_template: bool = False
    """Format each prompt as a user message with the model's chat template."""
    system_prompt: Annotated[str | None, _WITH_CHAT_TEMPLATE] = None
    """The system message that comes before the user message."""
    prompt_line_break: bool | None = None
    """End each prompt with a line break. By default it is on if the model was [fine-tuned that
    way](generation.md#tuned-models)."""
    temperature: NonNegative = 0.0
    """The sampling temperature. 0 means greedy decoding, unless `top_k`, `top_p` or `min_p` is set."""
    top_k: Step = 0
    """Top-k sampling: sample from this many of the most likely tokens. 0 means no limit."""
    top_p: Fraction = 0.0
    """Nucleus sampling: sample from the most likely tokens whose probabilities add up to this value. 0 means no
    limit."""
    min_p: Fraction = 0.0
    """Min-p sampling: sample from the tokens whose probability is at least this fraction of the highest."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """A value above 1 makes tokens less likely if they are already in the prompt or the generated text."""
    maximum_tokens: Count = 64
    """The maximum number of new tokens per sample."""
    num_samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES), IgnoredBy.CHAT, _with_prompt_source("unconditional")] = 1
    """The number of samples to generate without a prompt, up to 10,000,000."""
    prompt_end: Annotated[str, IgnoredBy.CHAT] = "\n"
    """The separator between prompts that are typed or read from a plain text file."""
    sample_input_file: Annotated[str | None, PathKind.LOCAL, IgnoredBy.CHAT, _with_prompt_source("input-file")] = None
    """The [file of prompts](generation.md#a-file-of-prompts): records, or plain text."""
    sample_output_file: Annotated[str, PathKind.LOCAL, IgnoredBy.CHAT] = "samples.txt"
    """The file that samples are written to, as JSON Lines. An existing file is [not
    overwritten](generation.md#the-output-file) without `--overwrite`."""
    recompute: bool = False
    """Generate without the KV cache."""

    @property
    def prompt_source(self) -> str:
        """`text_gen_type`, with its default resolved."""
        if self.text_gen_type:
            return self.text_gen_type
        return "input-file" if self.sample_input_file else "unconditional"


class EvaluationConfig(Section):
    """Evaluation"""

    shared_markers = (Affects.EVALUATION,)

    eval_tasks: tuple[str, ...] | None = None
    """The lm-evaluation-harness tasks to run, as names or YAML files."""
    eval_tasks_interval: Annotated[Count | None, Affects.UPDATES, IgnoredBy.EVAL] = None
    """The number of steps between [evaluations on `eval_tasks` during
    training](experiments.md#evaluation-during-training)."""
    eval_tasks_limit: Count | None = None
    """Score only this many examples of each task."""
    eval_num_fewshot: Step | None = None
    """The number of few-shot examples in each prompt. By default the task's own."""
    eval_results_prefix: Annotated[str, Affects.NOTHING, IgnoredBy.TRAIN] = ""
    """A prefix for the name of the results file."""

    @property
    def task_names(self) -> list[str]:
        """The entries of `eval_tasks`, each of which may hold several names with commas between them."""
        return [name for given in self.eval_tasks or () for name in given.split(",") if name]
