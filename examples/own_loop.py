"""A loop of your own, in a scope. Each round it asks two agents, and keeps the shorter answer.

python examples/own_loop.py
"""

import tempfile

from mam_fsm import Registry, Report, Turn, ask


def terse(turn: Turn) -> Report:
    return Report("done", "Wait for the cookie." + " Tested." * (turn.round > 1))


def wordy(turn: Turn) -> Report:
    return Report("done", "Rewrite the session layer from scratch.")


def critic(turn: Turn) -> Report:
    return Report("approve") if "Tested" in turn.prompt else Report("revise", "Add a test.")


if __name__ == "__main__":
    # However this block is left, the job ends. The table's limit on `revise` bounds the loop.
    with tempfile.TemporaryDirectory() as folder, Registry(folder) as reg, reg.job() as job:
        prompt, round = "Fix the flaky login test.", 0
        while job.outcome is None:
            round += 1
            answers = [ask(job, agent, prompt, round=round).text for agent in (terse, wordy)]
            job.send("review", data={"result": min(answers, key=len)})
            review = ask(job, critic, f"Review this: {job.data['result']}", role="reviewer")
            job.send(review.verdict, detail=review.text)
            prompt += f"\n{review.text}"
        print(f"{job.state} in round {round}: {job.data['result']}")
