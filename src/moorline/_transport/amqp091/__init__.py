"""AMQP 0-9-1. pika packs and unpacks its methods, through public names that every release has."""
