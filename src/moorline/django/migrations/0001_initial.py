from django.db import migrations

from moorline.django._operations import CreateTables


class Migration(migrations.Migration):
    initial = True
    operations = (
        CreateTables(
            [
                "moorline_schema",
                "moorline_outbox",
                "moorline_outbox_held",
                "moorline_outbox_relay",
                "moorline_outbox_messages",
                "moorline_inbox",
                "moorline_inbox_workers",
            ]
        ),
    )
