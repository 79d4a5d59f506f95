"""`deepy chat`: a conversation with a model in the terminal."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from megatron.config.errors import suggest_closest
from megatron.jobs.chat import Chat
from megatron.jobs.generate import LARGEST_INPUT
from megatron.jobs.loading import explain_out_of_memory, sampling_config
from megatron.jobs.prompts import ChatFormat
from megatron.messages import UserError, notice, say, tell
from megatron.run.arguments import Parser
from megatron.run.model_arguments import add_model_arguments, is_spare_rank, open_job_from_args

_REPLY_TOKENS = 1024  # unless the user or the model says otherwise
_HELP = """\
/clear         start a new conversation
/undo          take back the last message and its reply
/system TEXT   set the system prompt; with no text, remove it
/exit          leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends with a backslash goes on in the next."""
_COMMANDS = re.findall(r"^/\w+", _HELP, re.MULTILINE)


def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    if is_spare_rank():
        return
    job = open_job_from_args(args)
    ChatFormat(job.tokenizer)  # a model that cannot chat is refused before its weights are read
    keys: dict[str, object] = {"apply_chat_template": True}
    if args.system is not None:
        keys["system_prompt"] = args.system
    if "maximum_tokens" not in {*job.given_keys, *job.defaults.keys}:
        keys["maximum_tokens"] = _REPLY_TOKENS
    with explain_out_of_memory():
        chat = Chat(job.sampler(sampling_config(job).model_copy(update=keys)))
        if isinstance(sys.stdin, io.TextIOWrapper):  # bytes that are no text are refused with their message
            sys.stdin.reconfigure(errors="surrogateescape")
        if sys.stdin.isatty():
            _converse(chat)
        else:
            for text in _piped_messages():
                if not _respond(chat, text):
                    break


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy chat",
        description="Chat with a model in the terminal. Config keys control sampling, as in `--set temperature=0.8`.",
    )
    add_model_arguments(parser, batched=False)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt; overrides the key `system_prompt`")
    return parser


def _converse(chat: Chat) -> None:
    """At a keyboard, neither a mistake nor Ctrl-C ends the conversation."""
    with suppress(ImportError):
        import readline  # gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    tell("Type a message. /help lists the commands, and Ctrl-D leaves.")
    while True:
        text = None
        try:
            tell("")
            if not _respond(chat, text := _typed_message()):
                return
        except EOFError:
            tell("")
            return
        except KeyboardInterrupt:
            tell("\n(Ctrl-D leaves)" if text is None else "(stopped)")
        except UserError as error:
            tell(f"error: {error}")


def _typed_message() -> str:
    lines = [_typed_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _typed_line(". ")
    return "\n".join(lines)


def _typed_line(cue: str) -> str:
    if sys.stdout.isatty():
        return input(cue)
    tell(cue, end="")  # a file of the output holds only replies
    return input()


def _piped_messages() -> Iterator[str]:
    """A line is a message, and goes on after a backslash as a typed one does."""
    pending = ""
    while line := sys.stdin.readline(LARGEST_INPUT):
        pending += line.removeprefix("\ufeff").rstrip("\r\n")
        if pending.endswith("\\") and len(pending) < LARGEST_INPUT:
            pending = f"{pending[:-1]}\n"
        else:
            yield pending
            pending = ""
    yield pending


def _respond(chat: Chat, text: str) -> bool:
    """False at the wish to leave. A text that is not even close to a command is a message, whatever it begins with."""
    match text.split(maxsplit=1):
        case []:
            pass
        case ["/exit"] | ["/quit"]:
            return False
        case ["/help"]:
            tell(_HELP)
        case ["/clear"]:
            chat.messages.clear()
        case ["/undo"]:
            del chat.messages[-2:]
        case ["/system", *prompt]:
            chat.system = "".join(prompt).strip()
        case [word, *_] if word[0] == "/" and word not in _COMMANDS and (hint := suggest_closest(word, _COMMANDS)):
            raise UserError(f"that is no command.{hint}")
        case _:
            _answer(chat, text)
    return True


def _answer(chat: Chat, text: str) -> None:
    try:
        unfinished = chat.reply(text, lambda piece: say(piece, end=""))
    except KeyboardInterrupt:
        say("")
        raise
    say("")
    if unfinished:
        notice(unfinished)
