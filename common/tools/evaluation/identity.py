"""All that decides an evaluation's scores. Results share a folder only if they agree on it."""

import hashlib
from typing import Any

from common.checkpoints.manifest import json_digest
from common.checkpoints.stored import Stored, shared_digest
from common.cluster.peers import Peers
from common.config.keys import settings_of
from common.data.stream import fingerprint
from common.data.validation import windows_by_source
from common.plugins import loaded_plugins
from common.ruler.scoring import Tasks
from common.ruler.tasks import TASKS
from common.step.backend import Platform, Setup
from common.tools.evaluation.arguments import Evaluation
from common.tools.evaluation.folder import Record
from common.tools.evaluation.harness import HarnessTasks
from common.tools.evaluation.stored_model import PRECISION_KEYS, TEXT_KEYS


def record_of(asked: Evaluation, setup: Setup, platform: Platform) -> Record:
    """Every rank calls it."""
    config, stored = setup.config, asked.trained.stored

    def settings(*names: str) -> dict[str, Any]:
        return {name: value for name, value in settings_of(config).items() if name.startswith(names)}

    model = {"model": _of_weights(stored, setup.peers), **settings("model.", "rope.", *PRECISION_KEYS)}
    model["run.plugins"] = [plugin.sha256 for plugin in loaded_plugins() if not plugin.only_loss]
    if stored.base:
        model["base model"] = json_digest(sorted(stored.base.digests.items()))
    if config.precision.compute == "auto":
        model["run.device, which sets the precision"] = platform.device
    record = {"model": model}
    loss_plugins = {"plugin of the loss": [plugin.sha256 for plugin in loaded_plugins() if plugin.only_loss]}
    if corpus := asked.corpus:
        record["loss"] = settings(*TEXT_KEYS, "eval.position_bins") | loss_plugins
        record["loss"]["text in data.val"] = [fingerprint(source.stream) for source in corpus.val or ()]
        record["loss"]["--windows"] = sum(windows_by_source(corpus, config.data, asked.windows))
    if asked.passkeys:
        record["passkey"] = {"tokenizer": asked.passkeys.tokenizer.digest} | settings("run.seed") | loss_plugins
    if asked.tasks:
        record["tasks"] = settings("run.seed") | _of_tasks(asked.tasks)
    if asked.harness:
        record["harness"] = settings("run.seed") | _of_harness(asked.harness)
    return record


def _of_weights(stored: Stored, peers: Peers) -> str:
    """A checkpoint has checksums; the ranks share the reading of any other model."""
    if stored.manifest:
        return json_digest(stored.manifest.files)
    return shared_digest(peers.agree("the weights", stored.plain_reader), stored.table, peers)


def _of_tasks(tasks: Tasks) -> dict[str, Any]:
    prompts = tasks.prompts
    record = {
        "tokenizer": prompts.tokenizer.digest,
        "--chat": prompts.chat,
        "tokenizer or chat template": json_digest(prompts.specimen()),
        "end token": sorted(tasks.ends),
    }
    if any(TASKS[trial.task].needs_text for trial in tasks.trials):
        record["--haystack"] = hashlib.sha256(prompts.haystack.encode()).hexdigest()
    return record


def _of_harness(tasks: HarnessTasks) -> dict[str, Any]:
    tokenizer = tasks.subject.tokenizer
    return {
        "tokenizer": tokenizer.vocabulary_digest,
        "--chat": tasks.chat,
        "--num_fewshot": tasks.num_fewshot,
        "--limit": tasks.limit,
        "chat template": json_digest(tokenizer.chat_template if tasks.chat else None),
        "end token": sorted(tasks.subject.ends),
        "data.seq_len": tasks.subject.max_length,
    }
