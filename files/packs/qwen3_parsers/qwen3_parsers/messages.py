"""The message that a client sends back after a response with reasoning."""

# pydantic reads these annotations at run time, so they keep the spelling that every Python evaluates.
from typing import Optional

from openai.types.chat import ChatCompletionAssistantMessageParam


class AssistantMessageWithReasoning(ChatCompletionAssistantMessageParam, total=False):
    reasoning_content: Optional[str]
