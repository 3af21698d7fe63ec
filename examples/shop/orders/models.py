from django.db import models


class Order(models.Model):
    item = models.CharField(max_length=100)
    cents = models.PositiveIntegerField()


class Charge(models.Model):
    """No constraint keeps an order from having two. The inbox does."""

    order = models.ForeignKey(Order, models.PROTECT)
    cents = models.PositiveIntegerField()
