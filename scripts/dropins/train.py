"""One seeded run of a library's own training loop, with only its buffer's class swapped.

    python scripts/dropins/train.py {omnisafe,objectrl} {local,served,reseeded}

It writes the library's logs and `result.json` into the current directory.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from raybuffer import kinds
from raybuffer.core.verbs import resolve

SEED, STEPS, WARM_UP, BATCH_SIZE = 3, 600, 200, 64
CAPACITY = 500  # less than STEPS, so that the ring comes round


class Training(NamedTuple):
    buffer: object  # the one that the library holds
    networks: torch.nn.Module
    run: Callable[[], object]
    updates: Callable[[], int]  # by the library's own count


def sac_lag(buffer_class):
    import omnisafe
    from omnisafe.algorithms.off_policy import ddpg

    ddpg.VectorOffPolicyBuffer = buffer_class
    settings = {
        "seed": SEED,
        "train_cfgs": {"total_steps": STEPS, "torch_threads": 1},
        "algo_cfgs": {
            "steps_per_epoch": STEPS // 3,
            "start_learning_steps": WARM_UP,
            "warmup_epochs": 0,
            "size": CAPACITY,
            "batch_size": BATCH_SIZE,
        },
        "model_cfgs": {"actor": {"hidden_sizes": [64, 64]}, "critic": {"hidden_sizes": [64, 64]}},
        "logger_cfgs": {"use_wandb": False, "use_tensorboard": False},
    }
    agent = omnisafe.Agent("SACLag", "SafetyHopperVelocity-v1", custom_cfgs=settings)
    inner = agent.agent
    return Training(inner._buf, inner._actor_critic, agent.learn, lambda: inner._update_count)


def sac(buffer_class):
    from objectrl.agents import base_agent
    from objectrl.config.config import MainConfig
    from objectrl.experiments.control_experiment import ControlExperiment

    base_agent.ReplayBuffer = buffer_class
    settings = {
        "model": {"name": "sac"},
        "env": {"name": "hopper"},
        "system": {"seed": SEED, "device": "cpu", "storing_device": "cpu"},
        "training": {
            "max_steps": STEPS,
            "warmup_steps": WARM_UP,
            "buffer_size": CAPACITY,
            "batch_size": BATCH_SIZE,
            "eval_episodes": 1,
        },
        "logging": {"result_path": "logs"},
    }
    experiment = ControlExperiment(MainConfig.from_config(settings))
    agent = experiment.agent
    return Training(agent.experience_memory, agent, experiment.train, lambda: agent.n_iter)


LIBRARIES = {
    "omnisafe": (sac_lag, kinds.VectorOffPolicyBuffer),
    "objectrl": (sac, kinds.TensorDictBuffer),
}


def weights(networks):
    """ObjectRL's ensembles also keep a model with no values, on the meta device."""
    return torch.cat([p.detach().flatten() for p in networks.parameters() if not p.is_meta])


def digest(networks):
    return hashlib.sha256(weights(networks).numpy().tobytes()).hexdigest()


def reseeded(kind, *args, **kwargs):
    """Another seed for the buffer, with torch's generator left where the other runs have it."""
    return kind(*args, **kwargs, seed=kind(*args, **kwargs).buffer.spec.seed + 1)


def main(library, way):
    build, kind = LIBRARIES[library]
    if way == "served":
        from raybuffer.service.cluster import private_ray

        private_ray.start(num_cpus=1)  # never a cluster that happens to be running
    classes = {
        "local": kind,
        "served": partial(kind.remote, blocking=True),
        "reseeded": partial(reseeded, kind),
    }
    training = build(classes[way])
    if type(training.buffer) is not kind:
        sys.exit(f"{library} built a {type(training.buffer)}, and not a {kind.__name__}.")
    with training.buffer as buffer:
        first_weights = digest(training.networks)
        training.run()
        stats = resolve(buffer.buffer.stats())
    result = {
        "holder": type(buffer.buffer).__name__,
        "steps": STEPS,
        "batch_size": BATCH_SIZE,
        "stored": stats.stored,
        "sampled": stats.sampled,
        "updates": training.updates(),
        "first_weights": first_weights,
        "weights": digest(training.networks),
        "is_finite": bool(weights(training.networks).isfinite().all()),
    }
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
