"""What a user constructs."""

from ..contracts.messages import Message
from .agent_base import AgentBase
from .config import AgentConfig
from .llm import HelloAgentsLLM
from .session import Session

__all__ = ["AgentBase", "AgentConfig", "HelloAgentsLLM", "Message", "Session"]
