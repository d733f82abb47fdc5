"""Whatever happens to a cache and its data, it ends as a fresh build would."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from PIL import Image

import kdcache
from tests.support import files_of
from tests.zoo import Channels

OPTIONS = {"image_size": 8, "normalize": "0.1/0.9", "logits": "fp32", "device": "cpu"}


def content(cache):
    """Each image is of one colour, so that its logits are the same in every view."""
    dataset, rows = kdcache.CachedDataset(cache), {}
    for view in range(dataset.views):
        for batch in dataset:
            for row, sample in enumerate(batch.sample_ids.tolist()):
                label = batch.labels[row]
                logits = dict(zip(dataset.classes, batch.logits[row].tolist(), strict=True))
                rows[dataset.keys[sample], view] = (
                    dataset.classes[label] if label >= 0 else None,
                    logits | {"brightness": batch.images[row].mean().item()},
                )
    return rows


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home, self.numbers = Path(tempfile.mkdtemp()), itertools.count()
        self.images, self.cache = self.home / "images", self.home / "cache"
        self.classes, self.views, self.away = ["red", "green", "blue"], 1, []

    def teardown(self):
        shutil.rmtree(self.home)

    def put(self, folder, channel):
        number = next(self.numbers)
        colour = np.array([number % 90, number // 90, 20])
        colour[channel] += 160
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10, 10), tuple(colour.tolist())).save(folder / f"{number}.png")

    def build_afresh(self, cache):
        (self.home / "names.txt").write_text("\n".join(self.classes))
        options = {"teacher_classes": self.home / "names.txt", "embed_images": self.embeds}
        return kdcache.build_cache(
            Channels(), self.images, cache, views=self.views, **OPTIONS | options
        )

    @initialize(embeds=st.booleans())
    def start(self, embeds):
        for number in range(45):
            self.put(self.images / "train" / self.classes[number % 3], number % 3)
        for number in range(6):
            self.put(self.images / "val" / self.classes[number % 3], number % 3)
        self.embeds = embeds
        self.build_afresh(self.cache)

    def pick(self, number, split="train"):
        files = sorted((self.images / split).rglob("*.png"))
        return files[number % len(files)]

    @rule(count=st.integers(1, 70), channel=st.integers(0, 2), is_labelled=st.booleans())
    def add(self, count, channel, is_labelled):
        for _ in range(count):
            self.put(
                self.images / "train" / (self.classes[channel] if is_labelled else ""), channel
            )

    @rule(number=st.integers(0, 999))
    def remove(self, number):
        path = self.pick(number)
        self.away.append(path.rename(self.home / path.name))

    @rule(channel=st.integers(0, 2))
    def bring_back(self, channel):
        if self.away:
            path = self.away.pop()
            path.rename(self.images / "train" / self.classes[channel] / path.name)

    @rule(
        number=st.integers(0, 999),
        channel=st.integers(0, 2),
        split=st.sampled_from(["train", "val"]),
    )
    def relabel(self, number, channel, split):
        path = self.pick(number, split)
        path.rename(self.images / split / self.classes[channel] / path.name)

    @rule(channel=st.integers(0, 2), first=st.sampled_from("az"))
    def rename_a_class(self, channel, first):
        name = f"{first}{next(self.numbers)}"
        for split in ("train", "val"):
            (self.images / split / self.classes[channel]).rename(self.images / split / name)
        self.classes[channel] = name

    @rule()
    def grow(self):
        self.views += 1
        self.rerun(views=self.views)

    @rule(after=st.integers(0, 70))
    def kill(self, after):
        calls = itertools.count()

        def sync(descriptor):
            if next(calls) >= after:
                raise KeyboardInterrupt

        try:
            with mock.patch.object(os, "fsync", sync):
                kdcache.build_cache(Channels(), self.images, self.cache, device="cpu")
        except KeyboardInterrupt:
            pass

    @rule()
    def rerun(self, **options):
        with mock.patch.object(os, "fsync"):
            ours = kdcache.build_cache(Channels(), self.images, self.cache, device="cpu", **options)
            fresh = self.home / f"fresh-{next(self.numbers)}"
            theirs = self.build_afresh(fresh)
        found, expected = content(self.cache), content(fresh)
        assert found.keys() == expected.keys()
        for key, (label, values) in expected.items():
            assert found[key] == (label, pytest.approx(values, abs=1e-4))
        assert all(
            ours[key] == theirs[key] for key in ("samples", "views", "data", "preprocessing")
        )
        for split in ("training", "validation"):
            a, b = (summary["teacher"][split] for summary in (ours, theirs))
            assert a.get("by_class") == b.get("by_class") and a.get("listing") == b.get("listing")
            scores = [key for key, value in b.items() if isinstance(value, float)]
            assert [a[key] for key in scores] == pytest.approx([b[key] for key in scores], abs=1e-3)
        assert kdcache.verify(self.cache)["ok"]
        assert not [path for path in files_of(self.cache) if path.suffix == ".partial"]


TestHistory = History.TestCase
TestHistory.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=12, stateful_step_count=14
)
