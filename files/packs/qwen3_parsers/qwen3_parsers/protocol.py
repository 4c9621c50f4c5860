"""What vLLM's request classes gain. Its protocol module imports this one, and puts these classes before its own."""

# pydantic reads these annotations at run time, so they keep the spelling that every Python evaluates.
from typing import Any, Dict, List, Literal, Optional, Union

from pydantic import BaseModel, ConfigDict, Field, model_validator, with_config
from typing_extensions import Required, TypedDict

GUIDING_FIELDS = ("response_format", "guided_json", "guided_regex", "guided_choice")


@with_config(ConfigDict(extra="allow"))
class Part(TypedDict, total=False):
    type: Required[str]
    text: str


@with_config(ConfigDict(extra="ignore"))
class CalledFunction(TypedDict, total=False):
    arguments: Union[str, Dict[str, Any], None]
    name: Required[str]


@with_config(ConfigDict(extra="ignore"))  # such as the index that a client keeps from a stream
class EarlierCall(TypedDict, total=False):
    id: Optional[str]
    function: Required[CalledFunction]
    type: Optional[Literal["function"]]


@with_config(ConfigDict(extra="allow"))  # `messages.tidy` judges the others, and can name the message
class Message(TypedDict, total=False):
    role: Required[str]
    content: Union[str, List[Part], None]
    name: Optional[str]
    tool_call_id: Optional[str]
    tool_calls: Optional[List[EarlierCall]]
    reasoning: Optional[str]
    reasoning_content: Optional[str]
    refusal: Optional[str]


@with_config(ConfigDict(extra="forbid"))
class ThinkingSwitch(TypedDict, total=False):
    type: Required[Literal["enabled", "adaptive", "disabled"]]
    budget_tokens: Optional[int]


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int


class PromptFields(BaseModel):
    """Those that decide a chat's prompt, so that /tokenize counts what the chat endpoint does."""

    messages: List[Message] = Field(min_length=1)
    chat_template_kwargs: Optional[Dict[str, Any]] = None
    thinking: Union[ThinkingSwitch, bool, None] = None
    enable_thinking: Optional[bool] = None
    reasoning_effort: Optional[Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]] = None


class GuidedFields(BaseModel):
    """Keeps a request from vLLM's own guided decoding, which only `guided_grammar` still needs."""

    def to_sampling_params(self, default_max_tokens: int) -> Any:
        unguided = self.model_copy(update=dict.fromkeys((*GUIDING_FIELDS, "tools")))
        params = super(GuidedFields, unguided).to_sampling_params(default_max_tokens)  # type: ignore[misc]
        if params.guided_decoding.grammar is None:
            params.guided_decoding = None
        return params


class ChatFields(PromptFields, GuidedFields):
    _must_call: bool = False  # vLLM knows no "required", and parses calls only for "auto"
    _starts_in_reasoning: bool = False

    @model_validator(mode="before")
    @classmethod
    def check_tool_usage(cls, data: Any) -> Any:
        """Takes the place of vLLM's validator of this name. `chats.prepare` checks the choice."""
        if data.get("tool_choice") is None:
            return {**data, "tool_choice": "auto" if data.get("tools") else "none"}
        return data
