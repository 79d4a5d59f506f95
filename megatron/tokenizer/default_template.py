"""The built-in chat template.

Turns are ChatML's, and calls and reasoning have the tags that inference servers parse. A turn is written the same
whatever follows it, so every reply can be learnt, and a conversation's cache stays valid.
"""

from megatron.tokenizer.additions import Token

TOKENS = (
    *(Token(text, special=True) for text in ("<|im_start|>", "<|im_end|>")),
    *map(Token, ("<think>", "</think>", "<tool_call>", "</tool_call>")),
)

TEMPLATE = r"""{%- if tools %}
    {{- '<|im_start|>tools' }}
    {%- for tool in tools %}
        {{- '\n' ~ (tool.function or tool) | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ ('system' if message.role == 'developer' else message.role) }}
    {%- if message.name and message.role != 'assistant' %}
        {{- ' ' ~ message.name }}
    {%- endif %}
    {{- '\n' }}
    {%- set thought = message.reasoning_content or message.thinking or message.reasoning %}
    {%- if thought %}
        {{- '<think>\n' ~ thought ~ '\n</think>\n\n' }}
    {%- endif %}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content %}
        {{- message.content | map(attribute='text') | join }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' ~ function.name | tojson ~ ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else (function.arguments or {}) | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""
