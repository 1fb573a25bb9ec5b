"""Writes chats as files."""
