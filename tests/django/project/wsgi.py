from django.core.wsgi import get_wsgi_application
from django.db import connections

import moorline.django

application = get_wsgi_application()
moorline.django.publish("loaded")  # in the master, before it forks
connections.close_all()
