"""Fetching a checkpoint from the Hugging Face hub, into the cache that other tools share."""

from collections.abc import Callable
from pathlib import Path

from smol.errors import SmolError
from smol.formats.metadata import Metadata
from smol.models.checkpoint_family import read_family
from smol.models.hub_repo import HubRepo
from smol.models.shards import INDEX_FILE, SINGLE_FILE, read_index
from smol.models.tokenizer_files import SETTINGS_FILES, TOKENIZER_FILES
from smol.models.vocabulary import vocabulary_metadata
from smol.reporter import SILENT, Reporter


def download_checkpoint(
    repo_id: str, reporter: Reporter = SILENT, check: Callable[[Path, Metadata], None] | None = None
) -> Path:
    """The checkpoint's folder. The weights come last, once the small files show that smol can use them.

    `check` is shown the folder and the vocabulary before any weights are fetched.
    """
    repo = HubRepo(repo_id, reporter)
    folder = _config_folder(repo)
    config = read_family(folder).config
    repo.revision = folder.name  # One commit for all files, even if the repository changes meanwhile.
    if not any(all(map(repo.find, names)) for names in TOKENIZER_FILES):
        raise repo.unreachable or SmolError(f"{repo_id} has no tokenizer files. Use a GGUF file of the model.")
    for name in SETTINGS_FILES:
        repo.find(name)
    index = repo.find(INDEX_FILE)
    shards = sorted(set(read_index(index).values())) if index else [SINGLE_FILE]
    if not all((folder / shard).exists() for shard in shards):
        vocabulary = vocabulary_metadata(folder, config.count("vocab_size"))
        if check:
            check(folder, Metadata(vocabulary))
    for shard in shards:
        repo.require(shard, "smol reads safetensors and never pickles, so use a safetensors or GGUF copy of the model.")
    if repo.unreachable and not (folder / "tokenizer_config.json").exists():
        reporter.note("The hub is out of reach and tokenizer_config.json is not cached, so chat may not work.")
    return folder


def download_config(repo_id: str, reporter: Reporter = SILENT) -> Path:
    """A folder that holds the checkpoint's config.json."""
    return _config_folder(HubRepo(repo_id, reporter))


def _config_folder(repo: HubRepo) -> Path:
    return repo.require("config.json", "Give the id of a model's checkpoint, or of a repository of GGUF files.").parent
