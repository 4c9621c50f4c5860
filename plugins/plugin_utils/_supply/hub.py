"""A model on a hub. Only the controller talks to it, and keeps the files in huggingface_hub's own cache."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

from ...module_utils._base.errors import FleetError
from ...module_utils._engine import loaders
from ...module_utils._model import choosing, hashes, weights
from ...module_utils._model.choosing import Choices
from ...module_utils._model.shelf import File, refuse_outside
from ...module_utils._store.store import Store
from .._base.board import Board
from .._inputs import libraries
from .settings import Settings


class Hub:
    """`store` remembers the hashes of what has been downloaded."""

    def __init__(self, settings: Settings, store: Store, commit: str = "") -> None:
        libraries.require("huggingface_hub")
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")  # in this worker only
        if settings.bytes_a_second:
            os.environ["HF_HUB_DISABLE_XET"] = "1"  # its threads cannot be held back
        import huggingface_hub

        self.library, self.settings, self.store, self.commit = huggingface_hub, settings, store, commit
        self.name = settings.source.hub
        self._described: dict[str, File] = {}
        self.api = huggingface_hub.HfApi(settings.source.endpoint, token=settings.token)
        self.pacing = self._pacing() if settings.bytes_a_second else {}

    def resolve(self) -> Choices:
        """Sets `commit`, so that a branch that moves during the run changes nothing."""
        with self._asking():
            info = self.api.model_info(self.name, revision=self.settings.source.revision, timeout=60)
            self.commit = str(info.sha)
            return self._choose([each.rfilename for each in info.siblings or []])

    def file(self, name: str, sha: str) -> str:
        """Its path on the controller. One that the cache has spoilt is downloaded again."""
        with self._asking():
            for again in (False, True):
                path = self._download(name, again)
                if hashes.learn(self.store, [path], read_only=False)[path] == sha:
                    return path
        raise FleetError(
            f"{name} of {self.name} is corrupt: twice, {self.api.endpoint} sent other content than it announced. "
            "Nothing was stopped. Try again later, or name another `endpoint` in vllm_model_source."
        )

    def _choose(self, names: list[str]) -> Choices:
        """As in a folder, from empty files and the real indexes."""
        refuse_outside(dict.fromkeys(names))

        def check(flags: Mapping[str, Any]) -> None:
            layouts = loaders.layouts(flags, None) or []
            for index in {layout.index_file or "" for layout in layouts or loaders.USUAL}.intersection(names):
                Path(folder, index).write_bytes(Path(self._download(index)).read_bytes())
            try:
                wanted = weights.wanted(folder, layouts)
            except ValueError as error:
                raise FleetError(f"The index of {self.name} is damaged ({error}). Name another revision.") from error
            if layouts and (not wanted or wanted - set(names)):
                absent = sorted(wanted - set(names)) or [layout.pattern for layout in layouts]
                raise FleetError(
                    f"{self.name} lacks the weights that vLLM would load: {', '.join(absent[:3])}. "
                    "Check vllm_model_source, and load-format in vllm_args."
                )

        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).touch()
            return choosing.among(folder, self.settings.wish, check, self._describe_all)

    def _describe_all(self, names: Iterable[str]) -> dict[str, File]:
        new = [name for name in names if name not in self._described]
        with ThreadPoolExecutor(8) as pool:
            for name, file in zip(new, list(pool.map(self._describe, new))):
                self._described[name] = file or self._downloaded(name)
        return self._described

    def _describe(self, name: str) -> File | None:
        """A hub announces the SHA-256 of large files only."""
        url = self.library.hf_hub_url(self.name, name, revision=self.commit, endpoint=self.api.endpoint)
        found = self.api.get_hf_file_metadata(url=url, timeout=60)
        is_known = re.fullmatch(r"[0-9a-f]{64}", found.etag or "") and found.size is not None
        return File(str(found.etag), found.size or 0) if is_known else None

    def _downloaded(self, name: str) -> File:
        path = self._download(name)
        return File(hashes.learn(self.store, [path], read_only=False)[path], os.path.getsize(path))

    def _download(self, name: str, again: bool = False) -> str:
        options = {"revision": self.commit, "force_download": again, **self.pacing}
        return str(self.api.hf_hub_download(self.name, name, **options))

    def _pacing(self) -> dict[str, Any]:
        """The library tells its progress bar of each chunk, and reads no further until that returns."""
        from huggingface_hub.utils.tqdm import tqdm

        if "tqdm_class" not in inspect.signature(self.api.hf_hub_download).parameters:
            raise FleetError(
                f"The controller's huggingface_hub {self.library.__version__} cannot keep to vllm_model_bandwidth. "
                "Upgrade it, or download the model yourself and name its folder as `controller` in vllm_model_source."
            )
        board, limit = Board(self.settings.key), self.settings.bytes_a_second

        class Pace(tqdm):
            def update(self, n: float | None = 1) -> None:
                with board.paced("hub", max(int(n or 0), 0), limit):
                    pass

        return {"tqdm_class": Pace}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from huggingface_hub import errors

        token = "Set HF_TOKEN in vllm_secret_env, or on the controller."
        try:
            yield
        except FleetError:
            raise
        except errors.GatedRepoError as error:
            raise FleetError(
                f"{self.name} is gated. Accept its terms on the hub, and use that account. {token}"
            ) from error
        except errors.RevisionNotFoundError as error:
            revision = self.settings.source.revision
            raise FleetError(f"{self.name} has no revision {revision}. Correct vllm_model_source.") from error
        except errors.RepositoryNotFoundError as error:
            raise FleetError(
                f"{self.api.endpoint} has no model {self.name}, or it is private. Correct vllm_model_source. {token}"
            ) from error
        except Exception as error:  # its HTTP library, and so the errors, differ between its versions
            raise FleetError(
                f"The controller cannot get {self.name} from {self.api.endpoint}: {error}\n"
                "Nothing was stopped. Check vllm_model_source, the controller's network and its disk, then run again."
            ) from error
