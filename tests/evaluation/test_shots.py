import pytest

from dstrain.data.example import Example, Message
from dstrain.errors import UserError
from dstrain.evaluation.shots import with_shots

POOL = [Example(f"{task}{n % 5}", f"answer {task}{n % 5}", task=task) for task in "ab" for n in range(8)]


def test_shots_are_solved_rows_of_the_same_task_and_never_the_row_itself():
    examples = with_shots(POOL, POOL, 3, seed=0)
    assert [example.prompt for example in examples] == [row.prompt for row in POOL]
    for example in examples:
        questions, answers = example.history[::2], example.history[1::2]
        assert len(questions) == 3
        assert all(turn.content[0] == example.task and turn.content != example.prompt for turn in questions)
        assert answers == tuple(Message("assistant", f"answer {turn.content}") for turn in questions)


def test_the_seed_decides_the_shots_and_a_limit_does_not():
    assert with_shots(POOL[:4], POOL, 2, seed=0) == with_shots(POOL, POOL, 2, seed=0)[:4]
    assert with_shots(POOL, POOL, 2, seed=1) != with_shots(POOL, POOL, 2, seed=0)


def test_shots_come_after_the_system_message_and_before_the_rows_own_turns():
    history = (Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Hello"))
    [example] = with_shots([Example("2+2", "4", history, task="sums")], [Example("1+1", "2")], 1, seed=0)
    assert example.full_prompt == "Be brief.\n1+1\n2\nHi\nHello\n2+2"


def test_too_few_rows_are_refused():
    with pytest.raises(UserError, match="only 6 other rows of its task"):
        with_shots(POOL, POOL, 7, seed=0)
