"""`python agent.py`: a chat, or the folder's test cases."""

from argparse import Namespace

from . import chat, evaluating


def main(arguments: Namespace) -> int:
    arguments.file = arguments.folder / "cases.yaml"
    return evaluating.run(arguments) if arguments.test else chat.run(arguments)
