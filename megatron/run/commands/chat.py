"""`deepy chat`: a conversation with a model in the terminal."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from megatron.config.errors import suggest_closest
from megatron.jobs.chat import Chat
from megatron.jobs.loading import explain_out_of_memory
from megatron.jobs.prompts import MAX_INPUT_SIZE
from megatron.messages import UserError, notice, say, tell
from megatron.run.arguments import Parser
from megatron.run.model_arguments import add_model_arguments, is_spare_rank, open_job_from_args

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
    with explain_out_of_memory():
        chat = Chat.load(job, args.system)
        if isinstance(sys.stdin, io.TextIOWrapper):  # so that invalid bytes fail one message, with a clear error
            sys.stdin.reconfigure(errors="surrogateescape")
        if sys.stdin.isatty():
            _chat_in_terminal(chat)
        else:
            for text in _read_piped_messages():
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


def _chat_in_terminal(chat: Chat) -> None:
    """Chat at a terminal, where neither a mistake nor Ctrl-C ends the conversation."""
    with suppress(ImportError):
        import readline  # gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    tell("Type a message. /help lists the commands, and Ctrl-D leaves.")
    while True:
        text = None
        try:
            tell("")
            text = _read_typed_message()
            if not _respond(chat, text):
                return
        except EOFError:
            tell("")
            return
        except KeyboardInterrupt:
            tell("\n(Ctrl-D leaves)" if text is None else "(stopped)")
        except UserError as error:
            tell(f"error: {error}")


def _read_typed_message() -> str:
    lines = [_read_typed_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1].removesuffix("\\")
        lines.append(_read_typed_line(". "))
    return "\n".join(lines)


def _read_typed_line(prompt_text: str) -> str:
    if sys.stdout.isatty():
        return input(prompt_text)
    tell(prompt_text, end="")  # on stderr, so that redirected output holds only replies
    return input()


def _read_piped_messages() -> Iterator[str]:
    """Yield each line as a message. A line that ends with a backslash goes on in the next, as a typed one does."""
    pending = ""
    while line := sys.stdin.readline(MAX_INPUT_SIZE):
        pending += line.removeprefix("\ufeff").rstrip("\r\n")
        if pending.endswith("\\") and len(pending) < MAX_INPUT_SIZE:
            pending = f"{pending[:-1]}\n"
        else:
            yield pending
            pending = ""
    yield pending


def _respond(chat: Chat, text: str) -> bool:
    """Run a command or answer a message. Return false if the user asks to leave.

    Text that is not even close to a command is a message, whatever it begins with.
    """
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
        case [word, *_]:
            _refuse_misspelt_command(word)
            _answer(chat, text)
    return True


def _refuse_misspelt_command(word: str) -> None:
    if word.startswith("/") and word not in _COMMANDS:
        hint = suggest_closest(word, _COMMANDS)
        if hint:
            raise UserError(f"that is no command.{hint}")


def _answer(chat: Chat, text: str) -> None:
    try:
        unfinished = chat.reply(text, lambda piece: say(piece, end=""))
    except KeyboardInterrupt:
        say("")
        raise
    say("")
    if unfinished:
        notice(unfinished)
