"""A pull request that agents write and review, and that a person approves.

python -m mam_fsm verify pull_request:PULL_REQUEST

Its states have `turns`, so the proof bounds what it can spend. Only `pushing` changes the branch,
so nothing is merged unless CI, the reviewers and a person have each passed its last commit.
"""

from mam_fsm import Edge, Require, Spec, State

HOUR = 3600


def pull_request(reviewers=2, fixes=3, revisions=2, rebases=2, takeovers=2):
    return Spec(
        "pull_request",
        initial="planning",
        deadline=72 * HOUR,
        takeovers=takeovers,
        states=[
            State("planning", deadline=900, turns=1),
            State("coding", deadline=HOUR, turns=1),
            State("pushing", deadline=60),
            State("testing", deadline=HOUR),
            State("ci_down", backoff=(60, 1800)),
            State("reviewing", deadline=1800, turns=reviewers),
            State("awaiting_approval", deadline=48 * HOUR),
            State("merging", deadline=HOUR),
            State("rebasing", deadline=900, turns=1),
            State("merged", outcome="success"),
            State("failed", outcome="failure"),
            State("closed", outcome="cancelled"),
        ],
        edges=[
            Edge("planning", "planned", "coding"),
            Edge("coding", "coded", "pushing"),
            Edge("pushing", "pushed", "testing"),
            Edge("testing", "green", "reviewing"),
            Edge("testing", "red", "coding", limit=fixes, otherwise="failed"),
            Edge("testing", "outage", "ci_down", limit=5, otherwise="failed"),
            Edge("ci_down", "timeout", "testing"),
            Edge("reviewing", "pass", "awaiting_approval"),
            Edge("reviewing", "revise", "coding", limit=revisions, otherwise="failed"),
            Edge("awaiting_approval", "approve", "merging"),
            Edge("awaiting_approval", "reject", "closed"),
            Edge("merging", "landed", "merged"),
            Edge("merging", "conflict", "rebasing", limit=rebases, otherwise="failed"),
            Edge("rebasing", "rebased", "pushing"),
            Edge("*", "timeout", "failed"),
            Edge("*", "fail", "failed"),
            Edge("*", "cancel", "closed"),
        ],
        requires=[Require(event, since="pushing") for event in ("green", "pass", "approve")],
    )


PULL_REQUEST = pull_request()
