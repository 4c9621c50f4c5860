"""The model as vLLM calls it. Each half of a layer returns its rank's part of a sum."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.sampler import Sampler
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from . import weights
from .ahead import Unread, needs_only_token, sample
from .attention import GatedAttention
from .checkpoint import HEAD, TOWER, Checklist
from .config import FULL, LINEAR, Qwen35Config
from .delta import DeltaRule
from .feed_forward import Dense, Mixture
from .few import Few
from .norm import Norm
from .sight import Sight
from .states import States
from .steps import Slots
from .tower import Tower
from .weights import Place, under


class Layer(torch.nn.Module):
    def __init__(self, config: Qwen35Config, index: int, cache_config: Any) -> None:
        super().__init__()
        kind = config.layer_types[index]
        self.number = config.layer_types[:index].count(kind)  # of its KV cache, or of its pool of states
        self.mixer_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mixer = GatedAttention(config, cache_config) if kind == FULL else DeltaRule(config)
        self.network_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.network = Mixture(config) if config.has_experts else Dense(config.hidden_size, config.intermediate_size)

    def places(self) -> dict[str, Place]:
        return {
            "input_layernorm.weight": self.mixer_norm.place(),
            **under("self_attn" if isinstance(self.mixer, GatedAttention) else "linear_attn", self.mixer.places()),
            "post_attention_layernorm.weight": self.network_norm.place(),
            **under("mlp", self.network.places()),
        }


class Qwen35ForCausalLM(torch.nn.Module):
    states: States
    may_run_ahead, needs_logits = False, True  # in the current step
    unread: Unread | None = None  # the last step's tokens, if that ran ahead

    def __init__(self, config: Qwen35Config, cache_config: Any = None, quant_config: Any = None) -> None:
        """vLLM always passes `quant_config`. engine.py has refused any but None."""
        super().__init__()
        self.config = config
        self.embedding = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = torch.nn.ModuleList(Layer(config, n, cache_config) for n in range(config.num_hidden_layers))
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.sampler = Sampler()
        longest = config.max_position_embeddings
        rope = get_rope(config.head_dim, config.rotated_size, longest, config.rope_theta, True, config.scaling())
        self.angles = rope.cos_sin_cache.to(self.norm.scale)
        self.tower = Tower(config.vision, config.hidden_size) if config.vision else None
        self.sight = Sight(self.tower, config.rotary_axes()) if self.tower else None
        self._few: dict[int, Few] = {}  # by tokens; made once the weights, the states and the KV cache are there

    def allocate_states(self, slots: Slots) -> None:
        layers = self.config.layer_types.count(LINEAR)
        self.states = States(layers, *DeltaRule.state_shapes(self.config), slots, self.norm.scale.device)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        kv_caches: list[Tensor],
        attn_metadata: Any,
        intermediate_tensors: None = None,
    ) -> Tensor:
        residual, angles = self.embedding(input_ids), self.angles
        if not attn_metadata.num_prefill_tokens and Few.takes(len(residual)):
            self.states.rounds(0)  # checks that the scheduler planned no prompt either
            if len(residual) not in self._few:
                self._few[len(residual)] = self._program(residual, positions, kv_caches)
            return self._few[len(residual)].decode(residual, positions, attn_metadata)
        if self.sight and self.sight.views:
            self.sight.embed(residual)
            positions, angles = self.sight.angles(positions, angles)
        update = torch.zeros_like(residual)
        layer: Any
        cut_short: Any = None if self.needs_logits else self.layers[-1]
        for layer in self.layers:  # a module's __call__ would cost each token half as much as a launch
            hidden, mixer = layer.mixer_norm.add(update, residual), layer.mixer
            if isinstance(mixer, GatedAttention):
                if layer is cut_short and mixer.suits_kernels():
                    mixer.remember(hidden, positions, angles, kv_caches[layer.number], attn_metadata)
                    return hidden  # type: ignore[no-any-return]  # of which no row is read
                update = mixer.forward(hidden, positions, angles, kv_caches[layer.number], attn_metadata)
            else:
                update = mixer.forward(hidden, attn_metadata.num_prefill_tokens, self.states, layer.number)
            update = all_reduce(layer.network.forward(layer.network_norm.add(all_reduce(update), residual)))
        return self.norm.add(update, residual)

    def _program(self, embeddings: Tensor, positions: Tensor, kv_caches: list[Tensor]) -> Few:
        few = Few(embeddings, positions)
        layer: Any
        for layer in self.layers:
            layer.mixer_norm.add_to(few)
            if isinstance(layer.mixer, GatedAttention):
                layer.mixer.add_to(few, self.angles, kv_caches[layer.number])
            else:
                layer.mixer.add_to(few, self.states, layer.number)
            few.sum_ranks()
            layer.network_norm.add_to(few)
            layer.network.add_to(few)
            few.sum_ranks()
        self.norm.add_to(few)
        return few

    def compute_logits(self, hidden_states: Tensor, sampling_metadata: Any) -> Any:
        return self.logits_processor(self.lm_head, hidden_states, sampling_metadata)

    def sample(self, logits: Tensor, sampling_metadata: Any) -> Any:
        self.unread = None
        if not all(map(needs_only_token, sampling_metadata.seq_groups)):
            return sample(self.sampler, logits, sampling_metadata)
        tokens = Unread(self.sampler, logits, sampling_metadata)
        if self.may_run_ahead:
            self.unread = tokens
        else:
            tokens.read()
        return tokens.output()

    def load_weights(self, checkpoint: Iterable[tuple[str, Tensor]]) -> None:
        places = {
            "model.embed_tokens.weight": _vocabulary_place(self.embedding),
            "model.norm.weight": self.norm.place(),
            HEAD: _vocabulary_place(self.lm_head),
        }
        layer: Any
        for index, layer in enumerate(self.layers):
            places.update(under(f"model.layers.{index}", layer.places()))
        if self.tower:
            places.update(under(TOWER, self.tower.places()))
        checklist = Checklist(self.config)
        weights.load(places, checkpoint, checklist)
        if HEAD in checklist.missing:
            self.lm_head.weight = self.embedding.weight


def _vocabulary_place(table: Any) -> Place:
    """vLLM pads the vocabulary, so the last rank may have rows that no token uses."""
    rows = slice(table.shard_indices.org_vocab_start_index, table.shard_indices.org_vocab_end_index)
    target = table.weight.detach().zero_()[: rows.stop - rows.start]
    return Place(target, lambda tensor: tensor[rows])
