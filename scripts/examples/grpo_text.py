"""GRPO on distilgpt2: two generators, a scorer and a trainer, around one queue of groups.

    python scripts/examples/grpo_text.py
    python scripts/examples/grpo_text.py --kill-scorer

The model learns to answer "About the river:" with one whole sentence that names the river, and is
tested on topics that it never trained on. At the end, every group that was written must be
accounted for. It needs the extras `examples` and `transformers`, and downloads the model (350 MB).
"""

import argparse
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when transformers is imported

import numpy as np
import ray
import torch
import transformers
from matplotlib.figure import Figure
from tqdm import tqdm

import raybuffer as rb

MODEL = "distilbert/distilgpt2"
VOCABULARY = 10_000  # it keeps only its commonest tokens, for speed. A topic must be one of them
PROMPT, PROMPT_TOKENS, MAX_TOKENS = "About the {}:", 4, 10
TOPICS = ("dog", "cat", "river", "city", "king", "train", "house", "teacher", "winter", "ship")
TEST_TOPICS = ("mountain", "forest", "baby", "island", "bird", "school", "moon", "ocean")
GENERATORS = 2
GROUP = 8  # answers to one prompt
PROMPTS = 2  # the groups of one write
BATCH = GENERATORS * PROMPTS  # the groups of one update
LEARNING_RATE, CLIP = 3e-3, 0.2
RECENT = 20  # the groups that a mean reward is taken over
SOLVED = 0.9  # beyond this mean reward, most groups have equal rewards and are filtered

SCHEMA = {
    "topic": rb.Field((), "str"),
    "text": rb.Field((), "str"),
    "tokens": rb.Field((None,), "int64", pad="zero"),  # the prompt's, and then the answer's
    "log_probs": rb.Field((None,), "float32", pad="zero"),  # of the answer's, when it was sampled
    "version": rb.Field((), "int64", role="version"),
    "reward": rb.Field((), "float32", mutable=True),  # unfilled, until the scorer writes it
}


def reward_of(topic, text):
    """Half for naming the topic once, and half for a sentence of four words or more that ends."""
    words = re.findall("[a-z']+", text.lower())
    return (words.count(topic) == 1) / 2 + (len(words) >= 4 and text.endswith(".")) / 2


class Policy:
    def __init__(self):
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        self.model.resize_token_embeddings(VOCABULARY)
        # Only biases and norms learn, so there are few weights to send.
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter.ndim == 1)
        self.learned = [each for each in self.model.parameters() if each.requires_grad]

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.learned).detach()

    def load(self, weights):
        torch.nn.utils.vector_to_parameters(weights, self.learned)

    def answer(self, topics):
        """A group of rows for each topic. An answer ends at its first full stop."""
        topics = [topic for topic in topics for _ in range(GROUP)]
        (stop,) = self.tokenizer.encode(".")
        output = self.model.generate(
            **self.tokenizer([PROMPT.format(topic) for topic in topics], return_tensors="pt"),
            do_sample=True,
            top_k=0,
            max_new_tokens=MAX_TOKENS,
            eos_token_id=stop,
            pad_token_id=stop,
            output_logits=True,
            return_dict_in_generate=True,
        )
        answers = output.sequences[:, PROMPT_TOKENS:]
        log_probs = log_probs_of(answers, torch.stack(output.logits, 1))
        lengths = ((answers != stop).sum(1) + 1).tolist()
        return {
            "topic": topics,
            "text": [self.tokenizer.decode(answers[i, :n]) for i, n in enumerate(lengths)],
            "tokens": [output.sequences[i, : PROMPT_TOKENS + n] for i, n in enumerate(lengths)],
            "log_probs": [log_probs[i, :n] for i, n in enumerate(lengths)],
        }


def log_probs_of(tokens, logits):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@ray.remote(num_cpus=0)
class Board:
    """Where the trainer leaves its policy and its orders, and the scorer its rewards."""

    def __init__(self, weights):
        self.policy, self.rewards, self.is_doomed = (0, weights), [], False

    def publish(self, policy):
        self.policy = policy

    def fetch(self):
        return self.policy

    def report(self, rewards=()):
        self.rewards += rewards
        return self.rewards

    def doom(self, is_doomed):
        """Sets whether the scorer is to die on its next batch. Returns the order that stood."""
        was_doomed, self.is_doomed = self.is_doomed, is_doomed
        return was_doomed


@ray.remote(num_cpus=0)
class Generator:
    def run(self, replay, board, seed):
        """Writes until the board has no policy. Returns how many groups it wrote."""
        policy, rng, written = Policy(), random.Random(seed), 0
        torch.manual_seed(seed)
        while published := ray.get(board.fetch.remote()):
            version, weights = published
            policy.load(weights)
            rows = policy.answer(rng.sample(TOPICS, PROMPTS))
            rows["version"] = [version] * (PROMPTS * GROUP)
            ray.get(replay.store(rows))  # waits while the queue is full
            written += PROMPTS
        return written


@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=1)  # if it dies, Ray runs it again
class Scorer:
    def run(self, replay, board):
        while True:
            batch = ray.get(replay.sample(PROMPTS, consumer="score"))  # on lease, until the ack
            if ray.get(board.doom.remote(False)):
                os.kill(os.getpid(), signal.SIGKILL)

            rewards = torch.tensor(np.vectorize(reward_of)(batch["topic"], batch["text"])).float()
            ray.get(board.report.remote(rewards.mean(1).tolist()))
            # Equal rewards teach nothing. Such a group stays unfilled, so the trainer never has it.
            keep = rewards.std(1) > 0
            ray.get(replay.update(batch.row_ids[keep], {"reward": rewards[keep]}))
            ray.get(replay.ack(batch, keep))


class Trainer(Policy):
    def __init__(self):
        super().__init__()
        self.adam = torch.optim.Adam(self.learned, LEARNING_RATE)

    def update(self, batch):
        """One step of GRPO: each answer is judged against the others of its group."""
        rewards = batch["reward"]  # [BATCH, GROUP]
        advantage = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
        advantage = advantage.reshape(-1, 1)
        tokens, before = batch["tokens"].flatten(0, 1), batch["log_probs"].flatten(0, 1)
        is_real = torch.arange(before.shape[1]) < batch.lengths["log_probs"].reshape(-1, 1)

        logits = self.model(tokens[:, :-1]).logits[:, PROMPT_TOKENS - 1 :]
        ratio = (log_probs_of(tokens[:, PROMPT_TOKENS:], logits) - before).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        self.adam.zero_grad()
        (-gain[is_real].mean()).backward()
        self.adam.step()

    def evaluate(self):
        """The mean reward on the test's topics, and some of the answers."""
        rows = self.answer(TEST_TOPICS)
        answers = list(zip(rows["topic"], rows["text"], strict=True))
        return np.mean([reward_of(*each) for each in answers]), answers[:: 2 * GROUP]


def wait_for_redelivery(replay, seconds=60):
    deadline = time.monotonic() + seconds
    while not ray.get(replay.stats()).consumers["score"].redelivered:
        if time.monotonic() > deadline:
            sys.exit(f"The killed scorer's groups were not given again in {seconds} s.")
        time.sleep(0.2)


def train(trainer, updates, kill_at, seed):
    spec = rb.Spec(
        capacity=2 * BATCH * GROUP,  # a batch to train on, and the next
        schema=SCHEMA,
        view=rb.Group(GROUP, by="topic"),
        sampler=rb.Queue(consumers={"score": ["topic", "text"], "train": None}),
        limit=rb.Limit(max_lag=1),
    )
    with rb.serve(spec) as replay:
        board, scorer = Board.remote(trainer.weights()), Scorer.remote()
        generators = [Generator.remote() for _ in range(GENERATORS)]
        runs = [each.run.remote(replay, board, seed + i) for i, each in enumerate(generators)]
        scoring = scorer.run.remote(replay, board)

        trained = set()
        try:
            with tqdm(total=updates, unit=" updates") as progress:
                for update in range(1, updates + 1):  # each makes the policy of version `update`
                    batch = ray.get(replay.sample(BATCH, consumer="train", timeout=300))
                    if (batch["version"] < update - 2).any():
                        sys.exit(f"Update {update} got a group that lags by more than one version.")
                    trainer.update(batch)
                    trained.update(batch.ids.tolist())

                    rewards = ray.get(board.report.remote())
                    progress.set_postfix(reward=f"{np.mean(rewards[-RECENT:]):.2f}")
                    progress.update()
                    is_last = update == updates or np.mean(rewards[-RECENT:]) >= SOLVED

                    # None stops the generators, and the ack makes room for their last writes.
                    ray.get(board.publish.remote(None if is_last else (update, trainer.weights())))
                    ray.get(board.doom.remote(update == kill_at))
                    ray.get(replay.ack(batch))
                    if update == kill_at:
                        progress.write("Killing the scorer. Ray will report it, and restart it.")
                        wait_for_redelivery(replay)  # or its groups might expire while on lease
                    ray.get(replay.set_version(update))
                    if is_last:
                        break
        finally:
            ray.get(ray.wait([*runs, scoring], timeout=0)[0])  # a worker's own error
        written, stats = sum(ray.get(runs)), ray.get(replay.stats())
        ray.kill(scorer)
        return rewards, written, len(trained), stats


def plot(rewards, path):
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(rewards, ".", alpha=0.3, label="one group")
    recent = [np.mean(rewards[: i + 1][-RECENT:]) for i in range(len(rewards))]
    axes.plot(recent, label=f"the last {RECENT}")
    axes.set(title=f"GRPO on {MODEL}", xlabel="groups scored", ylabel="mean reward")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=35, help="fewer, if the task is solved")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=0.5, help="the mean reward to reach")
    parser.add_argument("--kill-scorer", action="store_true", help="in mid-run, with SIGKILL")
    parser.add_argument("--plot", type=Path, default=Path("out/grpo_text.png"))
    args = parser.parse_args()
    if args.updates < 2:
        parser.error("--updates must be at least 2")

    torch.manual_seed(args.seed)
    trainer = Trainer()
    before, _ = trainer.evaluate()
    kill_at = min(args.updates // 2, 15) if args.kill_scorer else None
    rewards, written, trained, stats = train(trainer, args.updates, kill_at, args.seed)
    after, answers = trainer.evaluate()
    plot(rewards, args.plot)

    for topic, text in answers:
        print(PROMPT.format(topic), *text.split())
    print(f"Mean reward on new topics: {before:.2f} before, {after:.2f} after. See {args.plot}.")
    scorer, held = stats.consumers["score"], stats.size // GROUP
    lost = written - trained - scorer.filtered - stats.expired - held
    print(
        f"Of {written} groups written: {trained} trained on, {scorer.filtered} filtered, "
        f"{stats.expired} expired, {held} still held, {lost} lost. "
        f"The scorer was given {scorer.redelivered} again."
    )
    if lost:
        sys.exit("The counts do not add up.")
    if args.kill_scorer and not scorer.redelivered:
        sys.exit("The run ended before the scorer was killed.")
    if after < args.target:
        sys.exit(f"The model did not learn: the target is {args.target:.2f}.")


if __name__ == "__main__":
    main()
