"""A reward with partial credit. Naming any team is better than naming none, which gives RL a first step to take."""

TEAMS = ("billing", "shipping", "repairs", "sales")


def route(reply: str, record: dict[str, str]) -> float:
    team = reply.strip()
    return 1.0 if team == record["answer"] else 0.1 if team in TEAMS else 0.0
