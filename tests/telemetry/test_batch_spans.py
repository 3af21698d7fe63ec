import moorline


async def test_a_batch_has_one_span_with_a_link_to_each_event(
    moorline_bus, moorline_broker, spans, measured
):
    service = moorline.Service("s")
    service.on("e", name="h", batch=3, batch_wait=60)(lambda numbers: None)
    async with moorline_bus.serve(service):
        for n in range(3):
            await moorline_bus.publish("e", n)
        await moorline_broker.wait_idle()
    finished = spans.get_finished_spans()
    [batch] = [each for each in finished if each.name.startswith("process")]
    sent = [each.context.span_id for each in finished if each.kind.name == "PRODUCER"]
    assert [link.context.span_id for link in batch.links] == sent
    assert (batch.parent, batch.attributes["messaging.batch.message_count"]) == (None, 3)
    [consumed] = measured()["messaging.client.consumed.messages"].data.data_points
    assert consumed.value == 3
