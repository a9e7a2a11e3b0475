import pytest

from apportion.rm import ConfigAccepted, DescribeNodes, Dispatcher, Register


async def test_an_argument_that_is_no_message_is_refused_and_stops_nothing():
    replies = []
    async with Dispatcher(replies.append) as dispatcher:
        with pytest.raises(TypeError, match="must be a Request"):
            dispatcher.send([Register()])
        with pytest.raises(TypeError, match="must be a Request"):
            await dispatcher.call(Register(), "Register")
        with pytest.raises(TypeError, match="must be a Query"):
            await dispatcher.inspect(DescribeNodes)
        assert replies == []
        await dispatcher.call(Register())
    assert [type(reply) for reply in replies] == [ConfigAccepted]
