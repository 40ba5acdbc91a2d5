"""Drains and stuck volumes: notice them, say what holds each volume, and repair what is safe."""
