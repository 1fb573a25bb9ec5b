"""Reads chats, and other apps' small files."""
