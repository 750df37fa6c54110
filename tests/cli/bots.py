"""Agents to chat with."""

from plait.agents import Agent
from plait.messages import Message, ToolCall
from plait.testing import ScriptedModel, Stall
from plait.tools import tool


async def refund(amount: int) -> str:
    """Pay a customer back."""
    return f"paid {amount}"


def reply(messages):
    last = messages[-1]
    if last.role == "tool":
        return f"The tool said: {last.text}"
    if last.text == "refund":
        return Message.assistant("One moment.", [ToolCall(id="1", name="refund", arguments='{"amount": 5}')])
    if last.text == "stall":
        return [Message.assistant("Hmm"), Stall()]
    return f"You have said {' and '.join(each.text for each in messages if each.role == 'user')}."


agent = Agent(ScriptedModel(reply), [tool(refund, approval=True)])
