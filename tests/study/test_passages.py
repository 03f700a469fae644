"""The sample, held to the rules of the method."""

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdtrack.domain.errors import CdtrackError
from cdtrack.study import spec
from cdtrack.study.text import passages

SIZES = {"train": 40, "calibration": 10, "test": 10}
words = st.text("abcé", min_size=1, max_size=9)


def draw(*corpora, seeds=(0,), tokens=5, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.json") for index in range(len(corpora))]
        for path, documents in zip(paths, corpora, strict=True):
            path.write_text(json.dumps(documents))
        data = spec.Data(tokens=tokens, **SIZES | sizes, sources=[{"path": str(path)} for path in paths])
        return passages.sample(data, seeds).datasets


def document(name, length):
    """At 5 tokens it is cut into `length` passages, each of which starts with its name and its place."""
    return " ".join(f"{name} {place} ".ljust(30, "x") for place in range(length))


def corpus(lengths, prefix="d"):
    return [document(f"{prefix}{number}", length) for number, length in enumerate(lengths)]


def splits_by(key, dataset):
    found = defaultdict(set)
    for passage in dataset.passages:
        found[key(passage)].add(passage.split)
    return found


@given(st.lists(words, max_size=80), st.integers(24, 60))
def test_cutting_equals_filling_passages_word_by_word(words, size):
    filled = [[]]
    for word in words:
        if len(" ".join([*filled[-1], word])) > size:
            filled.append([])
        filled[-1].append(word)
    if len(filled) > 1 and len(" ".join(filled[-1])) < size / 2:
        filled.pop()
    assert list(passages.cut(" ".join(words), size)) == [" ".join(one) for one in filled if len(one) >= 2]


@given(st.text(" \n\tab語", max_size=300), st.integers(24, 60))
def test_passages_are_short_parts_of_their_document_in_order(text, size):
    start = 0
    text = "a b " + text
    assert list(passages.cut(text, size))
    for passage in passages.cut(text, size):
        assert passage == passage.strip()
        assert len(passage) <= size
        start = text.index(passage, start) + len(passage)


@pytest.mark.parametrize(
    "sentence", ["今日は天気がとても良いですね。", "วันนี้อากาศดีมาก", "我们在训练中追踪概念。"]
)
def test_scripts_without_spaces_lose_no_text(sentence):
    text = (sentence * 20)[:90]
    assert list(passages.cut(text, 30)) == [text[:30], text[30:60], text[60:]]


@given(
    st.lists(st.lists(st.integers(1, 6), min_size=80, max_size=120), min_size=1, max_size=3),
    st.integers(0, 99),
)
def test_splits_get_their_sizes_in_equal_shares_and_whole_documents(lengths, seed):
    dataset = draw(*(corpus(one, f"s{index}-") for index, one in enumerate(lengths)), seeds=[seed])[seed]
    for split, size in SIZES.items():
        own = [passage for passage in dataset.passages if passage.split == split]
        assert [passage.position for passage in own] == list(range(size))
        shares = Counter(int(passage.text[1]) for passage in own)
        assert shares == Counter(passage.source for passage in own)
        assert set(shares.values()) <= {size // len(lengths), -(-size // len(lengths))}
    assert len({passage.text for passage in dataset.passages}) == 60
    names = splits_by(lambda passage: passage.text.split()[0], dataset)
    assert {len(splits) for splits in names.values()} == {1}
    numbered = {(passage.text.split()[0], passage.document) for passage in dataset.passages}
    assert len(numbered) == len(names) == len({number for _, number in numbered})


@given(st.randoms(use_true_random=False, note_method_calls=False), st.integers(1, 5))
def test_neither_order_nor_duplicates_change_the_sample(generator, copies):
    documents = corpus([1, 2, 3] * 30)
    shuffled = documents + documents[:20] * copies
    generator.shuffle(shuffled)
    assert len(draw(documents)[0].passages) == 60
    assert draw(shuffled) == draw(documents)


def test_a_seeds_sample_is_its_own_whatever_the_other_seeds():
    documents = corpus([2] * 300)
    both = draw(documents, seeds=[0, 1])
    assert [len(both[seed].passages) for seed in (0, 1)] == [60, 60]
    assert both[1] == draw(documents, seeds=[1])[1]
    assert len({p.text for p in both[0].passages} & {p.text for p in both[1].passages}) < 20


def test_the_sample_never_changes_unless_the_method_version_does():
    # Cells are known by this id, so another one would orphan every stored result.
    assert draw(corpus([1, 2, 3] * 30))[0].id[:16] == "750e5b7c8bb25e1b"


def test_every_part_of_a_source_is_as_likely_to_be_drawn():
    samples = draw(corpus([1, 3] * 400), seeds=range(40))
    numbers = [int(p.text.split()[0][1:]) for dataset in samples.values() for p in dataset.passages]
    # 2,400 draws: four standard deviations are 85 for a quarter.
    assert all(abs(count - 600) < 85 for count in Counter(number // 200 for number in numbers).values())
    assert abs(sum(number % 2 for number in numbers) - 1800) < 85


def test_sources_are_shuffled_together():
    order = [
        p.source for p in draw(corpus([1] * 90, "a"), corpus([1] * 90, "b"))[0].passages if p.split == "train"
    ]
    assert sum(order[i] != order[i + 1] for i in range(39)) > 10


def test_one_huge_document_is_divided_in_blocks_of_eight_with_one_warning(caplog):
    samples = draw([document("book", 5000)], seeds=[0, 1])
    blocks = splits_by(lambda passage: int(passage.text.split()[1]) // 8, samples[0])
    assert {len(splits) for splits in blocks.values()} == {1}
    assert len(blocks) == len({passage.document for passage in samples[0].passages})
    assert caplog.text.count("blocks of 8") == 1


def test_a_test_split_from_a_few_books_is_warned_of(caplog):
    draw(corpus([400] * 6), test=80)
    assert "The test split comes from only" in caplog.text
    caplog.clear()
    draw(corpus([2] * 400), test=80)
    assert "The test split" not in caplog.text


def test_text_that_documents_and_sources_share_is_drawn_once():
    common = document("licence", 2)
    first = [f"{common} {one}" for one in corpus([1] * 100, "a")]
    samples = draw(first, first[:50] + corpus([1] * 100, "b"), seeds=range(10)).values()
    assert [len({passage.text for passage in dataset.passages}) for dataset in samples] == [60] * 10


def test_single_sentences_can_all_be_used_and_one_too_few_is_refused():
    sentences = [f"Sentence {number}." for number in range(60)]
    assert {passage.text for passage in draw(sentences)[0].passages} == set(sentences)
    with pytest.raises(CdtrackError, match=r"too little text: 59 distinct .* need 60 .* lower data\.train"):
        draw(sentences[1:] * 3 + ["word", "NA"])
