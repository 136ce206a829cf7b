import re
from collections import Counter

import pytest

from common.data.tokenizer import ByteTokenizer
from common.errors import InputError
from common.ruler.prompts import Prompts, Trial, chosen_tasks, read_haystack
from common.ruler.scoring import effective_length, interval, share_found
from common.ruler.tasks import TASKS

BOOK = "".join(f"Chapter {n} was calm. Nobody came! Was it raining?\n" for n in range(400))


class Words:
    """A token for each word, which is as coarse as tokenizers get."""

    bos_id = None

    def encode(self, text):
        return text.split()


def text_of(task, length=6000, number=0, seed=0, haystack=BOOK):
    prompt = Prompts(ByteTokenizer(), seed, haystack).build(Trial(task, length, number))
    return bytes(prompt.ids).decode(), prompt.answers


def solve(task, text):
    """By reading the prompt, as a perfect model would."""
    question = text.rpartition("\n")[2]
    last = text.rpartition("\n\n")[2]  # after any example
    if task.startswith("niah"):
        needles = re.findall(r"A secret \w+ of (\S+) is (\S+)\.", text)
        return [value for key, value in needles if re.search(rf" {key}[ ,?]", question)]
    if task == "vt":
        known = [re.search(r"value (\d+)", question)[1]]
        for name, source in re.findall(r"SET (\w+) = (\w+)\.", last):
            known += [name] * (source in known)
        return known[1:]
    words = re.findall(r"\d+\. (\S+)" if task == "cwe" else r"[a-z]+", last.split("\n")[1])
    ranked = Counter(words).most_common()
    wanted = 10 if task == "cwe" else 3
    assert ranked[wanted - 1][1] > ranked[wanted][1]
    return [word for word, _ in ranked[:wanted]]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("length", [2048, 40_000])
def test_a_reader_of_the_prompt_finds_just_the_answers(task, length):
    for number in range(3):
        text, answers = text_of(task, length, number)
        assert sorted(solve(task, text)) == sorted(answers)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("tokenizer", "length"), [(ByteTokenizer(), 4096), (Words(), 1024), (Words(), 32768)])
def test_a_prompt_and_its_answer_fill_the_length(task, tokenizer, length):
    ids = Prompts(tokenizer, 0, BOOK).build(Trial(task, length, 0)).ids
    assert 0.96 * length < len(ids) + TASKS[task].new_tokens <= length


@pytest.mark.parametrize("task", TASKS)
def test_a_prompt_depends_on_the_seed_and_the_trial_alone(task):
    assert text_of(task) == text_of(task)
    assert len({text_of(task)[0], text_of(task, number=1)[0], text_of(task, seed=1)[0]}) == 3


def test_needles_lie_at_all_depths():
    for task in ("niah_single_1", "niah_single_2"):
        texts = [text_of(task, number=number)[0] for number in range(40)]
        assert {4 * text.index("A secret number of") // len(text) for text in texts} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "haystack", ["Short.\n", "no sentence ever ends here " * 500, "\u96e8\u304c\u964d\u308b\u3002" * 900]
)
def test_any_text_serves_as_a_haystack(haystack):
    text, answers = text_of("niah_multiquery", haystack=haystack)
    assert sorted(solve("niah", text)) == sorted(answers) and len(text.encode()) > 5700


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_haystack_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "book.txt").write_text(BOOK, encoding, newline=newline)
    assert read_haystack(str(tmp_path / "book.txt")) == BOOK


def test_an_empty_haystack_is_refused(tmp_path):
    (tmp_path / "book.txt").write_text("\n")
    with pytest.raises(InputError, match="holds no text"):
        read_haystack(str(tmp_path / "book.txt"))


def test_all_means_the_tasks_that_can_run():
    assert [len(chosen_tasks(["all"], has_haystack, "", "")) for has_haystack in (False, True)] == [6, 11]


def test_a_score_is_the_share_of_answers_found_in_any_case():
    assert share_found(["ABC", "de", "x", "y"], "abc, DE") == 0.5


def test_intervals_are_wilsons():
    """Newcombe (1998), table II."""
    assert interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_effective_length_ends_before_the_first_failure():
    assert effective_length({1024: 0.9, 2048: 0.86, 4096: 0.5, 8192: 0.9}) == 2048
    assert effective_length({1024: 0.5, 2048: 0.9}) is None
