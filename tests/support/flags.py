from megatron.run.cli import command_module


def flags_of(command):
    parser = command_module(command).build_parser()
    return [flag for action in parser._actions for flag in action.option_strings]
