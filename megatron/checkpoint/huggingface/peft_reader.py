"""Import of a PEFT LoRA adapter: its base model, with the adapter merged into each tensor as it is read.

Besides plain LoRA, this reads rsLoRA, DoRA, PiSSA and OLoRA, LoRA on embeddings and on stacked experts, whole modules
(`modules_to_save`), and single token rows (`trainable_token_indices`).

PEFT's tensors are in the family's layout, so merging happens there: a base tensor is converted to that layout, adapted,
and converted back. As in reader.py, `hf_name` is the family's usual name for a tensor, and `stored_name` is its name
in the adapter's file, which includes PEFT's wrapper modules.
"""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.format import Stage
from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, WeightFiles, previous_output
from megatron.checkpoint.huggingface.reader import HuggingFaceModel, read_card_history
from megatron.checkpoint.huggingface.weights import Link, TensorMap
from megatron.checkpoint.stored import VOCAB_TENSORS, WEIGHTS, View
from megatron.config.errors import show
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.pretrained import from_repository
from megatron.tokenizer.repository import Repository

ADAPTER_PREFIX = "base_model.model."
"""PEFT puts this before every tensor's name."""
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
BASE_FOLDER = "base"
"""The subfolder of an exported adapter that holds its base model, if Deepy had to write one."""

_DORA_SUFFIX = ".lora_magnitude_vector"
# With any of these options, an adapter cannot be merged into the base's matrices.
_UNMERGEABLE_OPTIONS = (
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# Values of `init_lora_weights` that leave the base's weights unchanged.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# Values that subtract a component from the base's weights, which can be recomputed from the base alone.
_RESIDUAL_INITS = ("pissa", "olora")
_MAX_ALPHA = 1e30
_MAX_VOCAB_SIZE = 2**24  # the largest of `trainable_token_indices` decides how many rows are allocated
_MERGE_HINT = "Merge it with PEFT's `merge_and_unload`, and name the result."
# The parts of a name that lead from one of PEFT's wrappers to the module inside it.
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter(?=\.base_layer))(?=\.)")
_STACKED_FACTOR = re.compile(r"(?P<experts>.*\.experts)(?P<inner>\.base_layer)?(?P<factor>\.lora_[AB]\.weight)")


def read_adapter_config(adapter: Repository) -> dict[str, Any]:
    """Read and validate adapter_config.json. Refuse an adapter that cannot be merged."""
    content = read_json(adapter.require(ADAPTER_CONFIG))
    source = f"{adapter.name}/{ADAPTER_CONFIG}"

    unsupported = [key for key in _UNMERGEABLE_OPTIONS if content.get(key)]
    if content.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if content.get("init_lora_weights", True) not in _PLAIN_INITS + _RESIDUAL_INITS:
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise UserError(f"{source}: Deepy cannot merge `{key}`: {show(content.get(key))}.\n{_MERGE_HINT}")

    alphas = content.get("alpha_pattern") or {}
    if not isinstance(alphas, dict) or not all(map(_is_alpha, [content.get("lora_alpha"), *alphas.values()])):
        raise UserError(f"{source}: `lora_alpha` and the values of `alpha_pattern` must be numbers.")

    # One list for the embedding, or a list for each module.
    token_indices = content.get("trainable_token_indices") or []
    if isinstance(token_indices, dict):
        id_lists = list(token_indices.values())
    else:
        id_lists = [token_indices]
    if not all(map(_is_token_id_list, id_lists)):
        raise UserError(f"{source}: `trainable_token_indices` must hold lists of token ids.")

    base = content.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise UserError(f"{source} does not name its base model. Write that into `base_model_name_or_path`.")
    return content


class _BaseModel(HuggingFaceModel):
    optional_tensors = frozenset({"score.weight"})  # a classifier's adapter brings its own

    def has_score(self) -> bool:
        return "score.weight" in self._stored_names


class PeftModel(View):
    """A base model with a PEFT adapter merged in.

    It may have a larger vocabulary than its base, and an untied head where the base's is tied.
    """

    stored: _BaseModel

    def __init__(self, adapter: Repository, adapter_config: dict[str, Any], base: Repository) -> None:
        self.repository = adapter
        self._adapter_config = adapter_config
        self._files = WeightFiles(adapter, ADAPTER_WEIGHT_FILES)
        has_score = any(name.startswith(f"{ADAPTER_PREFIX}score.") for name in self._files.paths)
        model = _BaseModel(base, as_reward_model=has_score or adapter_config.get("task_type") == "SEQ_CLS")
        super().__init__(model, model.config)
        self.source = adapter.name
        self._stored_names = self._map_stored_names()
        self._embedding = TensorMap(model.family, model.config, model.config_json).embedding_weight
        self._head = model.family.head_weight

        changes: dict[str, Any] = {"padded_vocab_size": self._vocab_rows()}
        if model.config.ties_head and self._unties_head():
            changes["no_weight_tying"] = True
        if model.config.reward_head:
            changes["reward_pad_token_id"] = self._reward_pad_token_id()
        self.config = model.config.model_copy(update=changes)

        stacked_experts = any(re.search(r"\.experts\.(gate_up|down)_proj", name) for name in self._stored_names)
        self._map = TensorMap(model.family, self.config, model.config_json, stacked_experts)
        self._validate_all_tensors_used()

    @property
    def history(self) -> tuple[Stage, ...]:
        return read_card_history(self.repository) or self.stored.history

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and name in self._map.link_of

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        link = self._map.link_of[name]
        if not any(map(self._is_adapted, link.hf_names)):
            return self._read_base(name)
        if all(hf_name in self._stored_names for hf_name in link.hf_names):
            parts = [self._read_adapter(hf_name) for hf_name in link.hf_names]
        else:
            parts = link.to_hf([self._read_base(deepy_name) for deepy_name in link.specs])
        adapted = (self._adapt(link, hf_name, part) for hf_name, part in zip(link.hf_names, parts, strict=True))
        return link.from_hf(name, adapted)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return from_repository(self.repository) or self.stored.tokenizer()

    # Merging

    def _read_base(self, name: str) -> Tensor:
        """Read a tensor of the base, resized to the adapter's vocabulary if it has a row for each token."""
        if name == "score.weight" and not self.stored.has_score():
            raise UserError(f"{self.source} is a classifier's adapter, and neither it nor its base holds score.weight.")
        if name == "head.weight" and self.stored.config.ties_head:
            name = "embed.weight"
        tensor = self.stored.read(name)
        if name not in VOCAB_TENSORS or len(tensor) == self.config.vocab_rows:
            return tensor
        # New rows are the mean of the old ones, as in `resize_token_embeddings` but without its noise.
        mean_row = tensor.float().mean(0).to(tensor.dtype)
        resized = mean_row.expand(self.config.vocab_rows, *tensor.shape[1:]).clone()
        resized[: len(tensor)] = tensor[: len(resized)]
        return resized

    def _read_adapter(self, hf_name: str) -> Tensor:
        return self._files.read(self._stored_names[hf_name])

    def _adapt(self, link: Link, hf_name: str, tensor: Tensor) -> Tensor:
        """Apply the adapter's whole copy of a tensor, then its LoRA factors, then its token rows."""
        if hf_name in self._stored_names:
            tensor = self._read_adapter(hf_name)
        if tensor.shape != link.hf_shapes[hf_name]:
            raise self._shape_error(hf_name)

        if self._factor_names(hf_name):
            # B @ A is [out, in], and an embedding or a GPT-2 matrix is stored as [in, out].
            if link.transposed or hf_name == self._embedding:
                tensor = self._merge_lora(hf_name, tensor.float().T).T
            else:
                tensor = self._merge_lora(hf_name, tensor.float())

        ids = self._token_ids(hf_name)
        if ids:
            rows = self._read_adapter(_module_of(hf_name) + TOKEN_ROWS_SUFFIX)
            if rows.shape != (len(ids), tensor.shape[1]) or max(ids) >= len(tensor):
                raise self._shape_error(hf_name)
            tensor = tensor.float().index_copy(0, torch.tensor(ids), rows.float())
        return tensor

    def _merge_lora(self, hf_name: str, weight: Tensor) -> Tensor:
        """Return W + scale * B @ A, where `weight` is [out, in] or [experts, out, in]."""
        a_name, b_name = self._factor_names(hf_name)
        a = self._read_adapter(a_name).float()  # [experts * rank, in]
        b = self._read_adapter(b_name).float()  # [out, rank * experts]
        is_stacked = weight.dim() == 3
        num_experts = len(weight) if is_stacked else 1
        out_features, in_features = weight.shape[-2:]
        is_valid_a = a.dim() == 2 and len(a) > 0 and len(a) % num_experts == 0 and a.shape[1] == in_features
        if not is_valid_a or b.shape != (out_features, len(a)):
            raise self._shape_error(hf_name)

        rank = len(a) // num_experts
        divisor = rank**0.5 if self._adapter_config.get("use_rslora") else rank
        scale = self._alpha(hf_name, a_name) / divisor
        if is_stacked:
            a = a.view(num_experts, rank, in_features)
            b = b.view(out_features, rank, num_experts).permute(2, 0, 1)  # [experts, out, rank]
        elif hf_name != self._embedding:
            weight = _residual_weight(weight, self._adapter_config.get("init_lora_weights"), rank, scale)
        weight = weight + scale * b @ a

        # DoRA: the merged matrix gives each output row's direction, and a trained vector gives its norm.
        magnitude_name = _module_of(hf_name) + _DORA_SUFFIX
        if magnitude_name in self._stored_names:
            magnitudes = self._read_adapter(magnitude_name).float()
            if magnitudes.shape != (out_features,):
                raise self._shape_error(hf_name)
            weight = weight * (magnitudes / weight.norm(dim=-1)).unsqueeze(-1)
        return weight

    def _alpha(self, hf_name: str, factor_name: str) -> float:
        """Return a tensor's alpha. `alpha_pattern` matches modules, or parameters under `target_parameters`."""
        module = self._runtime_module_name(factor_name)
        if not hf_name.endswith(".weight"):  # stacked experts, which are a bare parameter
            names = [f"{module}.{hf_name.split('.')[-1]}"]
        elif self._adapter_config.get("target_parameters"):
            names = [module, f"{module}.weight"]
        else:
            names = [module]
        for pattern, alpha in (self._adapter_config.get("alpha_pattern") or {}).items():
            try:
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                    return alpha
            except re.error as error:
                raise UserError(f"{self.source}: a key of `alpha_pattern` is not a pattern: {error}.") from None
        return self._adapter_config["lora_alpha"]

    def _shape_error(self, hf_name: str) -> UserError:
        return UserError(f"{self.source} does not fit {self.stored.source}: {hf_name} has another shape there.")

    # What the adapter holds

    def _map_stored_names(self) -> dict[str, str]:
        """Return the stored name of each of the adapter's tensors, by its name without PEFT's prefix and wrappers."""
        stored_names: dict[str, str] = {}
        # Originals come first, so that a module's trained copy overwrites its original.
        for stored_name in sorted(self._files.paths, key=lambda name: ".original_module." not in name):
            name = stored_name.removeprefix(ADAPTER_PREFIX)
            if self.stored.is_unused(name):
                continue
            stacked = _STACKED_FACTOR.fullmatch(name)
            if stacked:
                parameter = self._stacked_parameter(stacked["experts"], is_inner=bool(stacked["inner"]))
                name = f"{stacked['experts']}.{parameter}{stacked['factor']}"
            name = _WRAPPER.sub("", name).replace(f"{_DORA_SUFFIX}.weight", _DORA_SUFFIX)
            stored_names[self.stored.normalize_name(name)] = stored_name
        return stored_names

    def _stacked_parameter(self, experts: str, is_inner: bool) -> str:
        """Return which parameter of the module `experts` a pair of factors adapts.

        PEFT does not store that. It wraps the module once for each adapted parameter, with `gate_up_proj` innermost.
        """
        if is_inner:
            return "gate_up_proj"
        if f"{ADAPTER_PREFIX}{experts}.base_layer.lora_A.weight" in self._files.paths:
            return "down_proj"
        # There is only one wrapper, so the config decides.
        targets = self._adapter_config.get("target_parameters")
        gate_up = f".{experts}.gate_up_proj"
        if isinstance(targets, list) and any(gate_up.endswith(f".{target}") for target in targets):
            return "gate_up_proj"
        return "down_proj"

    def _is_adapted(self, hf_name: str) -> bool:
        module = _module_of(hf_name)
        names = (hf_name, f"{module}.lora_A.weight", f"{module}.lora_embedding_A", module + TOKEN_ROWS_SUFFIX)
        return not self._stored_names.keys().isdisjoint(names)

    def _factor_names(self, hf_name: str) -> tuple[str, ...]:
        """Return the names of a tensor's A and B, or an empty tuple if it has no LoRA factors."""
        module = _module_of(hf_name)
        for a, b in (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")):
            if f"{module}.{a}" in self._stored_names and f"{module}.{b}" in self._stored_names:
                return f"{module}.{a}", f"{module}.{b}"
        return ()

    def _token_ids(self, hf_name: str) -> list[int]:
        """Return the rows of a matrix that the adapter replaces."""
        name = _module_of(hf_name) + TOKEN_ROWS_SUFFIX
        if name not in self._stored_names:
            return []
        ids = self._adapter_config.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            module = self._runtime_module_name(name)
            matching = [module_ids for key, module_ids in ids.items() if module.endswith(key)]
            # A tied head is not named, and follows the embedding.
            ids = matching[0] if matching else next(iter(ids.values()))
        if not ids:
            raise UserError(f"{self.source} holds {self._stored_names[name]}, and no `trainable_token_indices` for it.")
        return ids

    def _runtime_module_name(self, name: str) -> str:
        """Return the name that a tensor's module has in `transformers`, against which PEFT matches its settings."""
        unwrapped = _WRAPPER.sub("", self._stored_names[name].removeprefix(ADAPTER_PREFIX))
        return re.sub(r"\.(lora_.*|token_adapter\..*|weight)$", "", unwrapped)

    def _validate_all_tensors_used(self) -> None:
        hf_names = [hf_name for link in self._map.links for hf_name in link.hf_names]
        if self.config.ties_head:
            hf_names.append(self._head)
        known = set(hf_names)
        for hf_name in hf_names:
            factor_names = self._factor_names(hf_name)
            if factor_names:
                known.update([*factor_names, _module_of(hf_name) + _DORA_SUFFIX])
            if hf_name in (self._embedding, self._head):
                known.add(_module_of(hf_name) + TOKEN_ROWS_SUFFIX)
        unknown = self._stored_names.keys() - known
        if unknown:
            raise UserError(
                f"{self.source} holds {self._stored_names[min(unknown)]}, which Deepy cannot merge into "
                f"{self.stored.source}.\n{_MERGE_HINT}"
            )

    # How the adapter changes the base's config

    def _vocab_rows(self) -> int:
        # PEFT stores the whole embedding once it has been resized.
        for hf_name in (self._embedding, self._head):
            if hf_name in self._stored_names:
                matrix = self._read_adapter(hf_name)
                if matrix.dim() == 2:
                    return len(matrix)
        ids = self._token_ids(self._embedding) + self._token_ids(self._head)
        return max(self.stored.config.vocab_rows, max(ids, default=-1) + 1)

    def _unties_head(self) -> bool:
        """Return whether the adapter makes a tied embedding and head differ.

        Without `ensure_weight_tying`, PEFT's factors and saved copies apply to only one of the matrix's two uses.
        """
        if self._adapter_config.get("ensure_weight_tying"):
            return False
        if self._factor_names(self._embedding) or self._factor_names(self._head):
            return True
        head_ids = self._token_ids(self._head)
        if head_ids and head_ids != self._token_ids(self._embedding):
            return True
        stored_whole = [name for name in (self._embedding, self._head) if name in self._stored_names]
        if len(stored_whole) == 2:
            return not torch.equal(self._read_adapter(self._embedding), self._read_adapter(self._head))
        return bool(stored_whole) and self._is_in_modules_to_save(stored_whole[0])

    def _is_in_modules_to_save(self, hf_name: str) -> bool:
        module = self._runtime_module_name(hf_name)
        saved = self._adapter_config.get("modules_to_save")
        return isinstance(saved, list) and any(module.endswith(str(name)) for name in saved)

    def _reward_pad_token_id(self) -> int | None:
        """Return the padding token that a classifier's adapter was trained with."""
        # Deepy's own adapters are read at the last token, unless their base is itself a classifier.
        if previous_output(self.repository.folder):
            return HuggingFaceModel(self.stored.repository).config.reward_pad_token_id
        # Other trainers set it in the base's config, which an adapter does not save. Its tokenizer still shows it.
        tokenizer = from_repository(self.repository)
        if tokenizer and "pad_token" in tokenizer.special_tokens:
            return tokenizer.backend.token_to_id(tokenizer.special_tokens["pad_token"])
        return self.stored.config.reward_pad_token_id


def _module_of(hf_name: str) -> str:
    """Return the name under which PEFT stores a matrix's factors. For a bare parameter, that is its own name."""
    return hf_name.removesuffix(".weight")


def _residual_weight(weight: Tensor, init: object, rank: int, scale: float) -> Tensor:
    """Return what PiSSA or OLoRA leaves of a matrix after taking its initial factors out of it."""
    if init == "pissa":
        u, s, vh = torch.linalg.svd(weight, full_matrices=False)
        return weight - u[:, :rank] * s[:rank] @ vh[:rank]
    if init == "olora":
        q, r = torch.linalg.qr(weight)
        return weight - scale * q[:, :rank] @ r[:rank]
    return weight


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_ALPHA  # false for NaN too


def _is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(i) is int and 0 <= i < _MAX_VOCAB_SIZE for i in value)
