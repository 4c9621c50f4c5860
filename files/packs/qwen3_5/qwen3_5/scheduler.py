"""vLLM's scheduler, which also gives each sequence a slot for its delta-rule state and plans what happens to it."""

from __future__ import annotations

from typing import Any

from vllm.core.scheduler import Scheduler
from vllm.engine_fixes import prompt_logprobs
from vllm.sequence import SequenceStatus

from .ahead import mend_block
from .layout import KEY, CachedAs, Planner, Run, pictures_of
from .prefixes import Prefixes
from .steps import Clear, Copy, Move, Park, Segment, Sights, Step, Unpark, slots_for

# For prompt_logprobs and echo, in one step. vLLM holds several copies of their logits, and reserves memory for none.
MOST_SCORED_TOKENS = 128


class StateScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        slots = slots_for(self.scheduler_config, self.cache_config)
        caching = self.cache_config.enable_prefix_caching
        self._prefixes = Prefixes(slots.snapshots, self.cache_config.block_size) if caching else None
        self._free_slots = list(slots.running)
        self._slots: dict[int, int] = {}  # by sequence id
        self._parked: set[int] = set()
        self._moves: list[Move] = []  # since the last step that ran the model
        self._skipped: dict[int, int] = {}  # without chunked prefill: the restored tokens of this step's prompts
        self._scored = 0  # tokens, in this step
        self._planner = Planner()
        allocate = self.block_manager._allocate_sequence
        self.block_manager._allocate_sequence = lambda seq: allocate(CachedAs(seq))

    def add_seq_group(self, seq_group: Any) -> None:
        if set(seq_group.multi_modal_data) - {KEY}:
            raise ValueError("qwen3_5 takes no multi_modal_data. Send images to the server's /v1/chat/completions.")
        super().add_seq_group(seq_group)

    def schedule(self) -> tuple[list[Any], Any, bool]:
        batch, outputs, allow_async = super().schedule()
        if batch:
            sights = self._plan_pictures(batch, outputs)
            needs_logits = any(entry.do_sample or entry.sampling_params.prompt_logprobs is not None for entry in batch)
            batch[0].state_step = self._plan(batch, sights)._replace(
                needs_logits=needs_logits, may_run_ahead=allow_async
            )
        return batch, outputs, allow_async

    def fork_seq(self, parent_seq: Any, child_seq: Any) -> None:
        super().fork_seq(parent_seq, child_seq)
        if parent_seq.seq_id in self._slots:
            self._moves.append(Copy(self._slots[parent_seq.seq_id], self._take_slot(child_seq)))

    def free_seq(self, seq: Any) -> None:
        """vLLM calls this for a sequence that ends, is cancelled or will be recomputed, and may do so twice."""
        super().free_seq(seq)
        self._release(seq)

    def _schedule(self) -> Any:
        self._scored = 0
        outputs = super()._schedule()
        for scheduled in outputs.scheduled_seq_groups[: outputs.num_prefill_groups]:
            if scheduled.seq_group.seqs[0].seq_id not in self._slots:
                self._admit(scheduled, outputs)
        return outputs

    def _schedule_running(self, budget: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super()._schedule_running(budget, *args, **kwargs)
        for group in self.running:  # left out for lack of tokens, but they hold slots
            budget.add_num_seqs(group.request_id, group.get_max_num_running_seqs())
        for group in self._async_stopped:  # at the length limit: no longer counted, and not yet freed
            self._release(group.seqs[0])
        return outputs

    def _get_num_new_tokens(self, seq_group: Any, status: Any, enable_chunking: bool, budget: Any) -> int:
        tokens = int(super()._get_num_new_tokens(seq_group, status, enable_chunking, budget))
        if enable_chunking and prompt_logprobs.are_pending(seq_group):
            if tokens > (room := MOST_SCORED_TOKENS - self._scored):
                tokens = room - room % self.cache_config.block_size
            self._scored += tokens
        return tokens

    def _append_slots(self, seq_group: Any, *args: Any, **kwargs: Any) -> None:
        if self._prefixes and len(seq_group.seqs) == 1:
            (seq,) = seq_group.seqs
            mend_block(self.block_manager.block_tables[seq.seq_id], seq, self.cache_config.block_size)
            if seq.get_len() % self.cache_config.block_size == 0 and not seq.is_prefill():
                return  # its slot is there. A full block is hashed at once, so it gets its last token a step later.
        super()._append_slots(seq_group, *args, **kwargs)

    def _swap_out(self, seq_group: Any, blocks_to_swap_out: Any) -> None:
        super()._swap_out(seq_group, blocks_to_swap_out)
        for seq in seq_group.get_seqs(SequenceStatus.SWAPPED):
            self._free_slots.append(self._slots.pop(seq.seq_id))
            self._moves.append(Park(self._free_slots[-1], seq.seq_id))
            self._parked.add(seq.seq_id)

    def _swap_in(self, seq_group: Any, blocks_to_swap_in: Any) -> None:
        super()._swap_in(seq_group, blocks_to_swap_in)
        for seq in seq_group.get_seqs(SequenceStatus.RUNNING):
            self._parked.remove(seq.seq_id)
            self._moves.append(Unpark(seq.seq_id, self._take_slot(seq)))
            if self._prefixes:
                self._prefixes.note_written(self._blocks(seq.seq_id), 0, seq.data.get_num_computed_tokens())

    def _admit(self, scheduled: Any, outputs: Any) -> None:
        group = scheduled.seq_group
        (seq,) = group.seqs
        slot, skipped, snapshot = self._take_slot(seq), 0, None
        if self._prefixes:
            may_skip = not prompt_logprobs.are_pending(group)
            skipped, snapshot = self._prefixes.admit(seq.seq_id, self._blocks(seq.seq_id), seq.get_len(), may_skip)
        self._moves.append(Clear(slot) if snapshot is None else Copy(snapshot, slot))
        if group.metrics.num_cached_tokens is None:  # after a preemption it would count its own work
            group.metrics.num_cached_tokens = skipped
        if self.scheduler_config.chunked_prefill_enabled:
            # vLLM would run the last token of each cached chunk again, which a state does not survive.
            seq.data.update_num_computed_tokens(skipped)
            chunk = min(scheduled.token_chunk_size, seq.get_len() - skipped)
            outputs.num_batched_tokens -= scheduled.token_chunk_size - chunk
            scheduled.token_chunk_size = chunk
        else:
            self._skipped[seq.seq_id] = skipped

    def _plan_pictures(self, batch: list[Any], outputs: Any) -> Sights | None:
        layouts = [pictures_of(scheduled.seq_group) for scheduled in outputs.scheduled_seq_groups]
        if not any(layouts):
            return None
        runs = []
        for entry, pictures in zip(batch, layouts):
            entry.multi_modal_data = None  # or the model runner would try to read them
            for seq_id, data in entry.seq_data.items():
                if entry.is_prompt:
                    start = data.get_num_computed_tokens()
                    runs.append(Run(pictures, start + self._skipped.get(seq_id, 0), start + entry.token_chunk_size))
                else:
                    runs.append(Run(pictures, data.get_len() - 1, data.get_len()))
        return self._planner.plan(runs)

    def _plan(self, batch: list[Any], sights: Sights | None) -> Step:
        """Snapshots are handed out in the order in which they get written: by the moves, then by the segments."""
        decoding = []
        for entry in (entry for entry in batch if not entry.is_prompt):
            for seq_id, data in entry.seq_data.items():
                decoding.append(self._slots[seq_id])
                if self._prefixes:
                    self._moves += self._prefixes.decode(seq_id, self._blocks(seq_id), data.get_len() - 1, decoding[-1])
        segments = [segment for entry in batch if entry.is_prompt for segment in self._plan_prompt(entry)]
        moves, self._moves = self._moves, []
        return Step(moves, segments, decoding, sights)

    def _plan_prompt(self, entry: Any) -> list[Segment]:
        ((seq_id, data),) = entry.seq_data.items()
        skipped, slot = self._skipped.pop(seq_id, 0), self._slots[seq_id]
        entry.computed_block_nums = entry.block_tables[seq_id][: skipped // self.cache_config.block_size]
        start = data.get_num_computed_tokens()
        if not self._prefixes:
            return [Segment(entry.token_chunk_size, slot)]
        return self._prefixes.prefill(
            seq_id, self._blocks(seq_id), start + skipped, start + entry.token_chunk_size, slot
        )

    def _take_slot(self, seq: Any) -> int:
        slot = self._slots[seq.seq_id] = self._free_slots.pop()
        return slot

    def _release(self, seq: Any) -> None:
        if seq.seq_id in self._slots:
            self._free_slots.append(self._slots.pop(seq.seq_id))
        elif seq.seq_id in self._parked:
            self._parked.remove(seq.seq_id)
            self._moves.append(Unpark(seq.seq_id, None))
        if self._prefixes:
            self._prefixes.forget(seq.seq_id)

    def _blocks(self, seq_id: int) -> Any:
        return self.block_manager.block_tables[seq_id].blocks
