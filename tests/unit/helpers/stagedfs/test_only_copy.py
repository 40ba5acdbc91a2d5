"""Where two features meet, no byte is lost and no pod ends before its bytes are stored."""

from agent.helpers.stagedfs.store.metadata import Metadata


def test_a_chown_of_a_stored_database_keeps_its_log(world):
    world.store.put("db", b"tables")
    world.store.put("db-wal", b"commits")
    fs = world.daemon()

    async def program():
        await fs.stat("db")
        await fs.stat("db-wal")
        for name in ("db", "db-wal"):
            await fs.set(name, Metadata(uid=7))

    fs.run(program())
    world.settle()
    assert world.store.objects == {"db": b"tables", "db-wal": b"commits"}


def test_a_log_that_is_moved_away_from_its_changed_database_arrives(world):
    world.store.put("db", b"tables")
    world.store.put("db-wal", b"commits")
    fs = world.daemon()

    async def program():
        await fs.list("")
        await fs.stat("db-wal")
        await fs.write("db", b"restored")
        await fs.rename("db-wal", "kept")

    fs.run(program())
    world.settle()
    assert world.store.objects == {"db": b"restored", "kept": b"commits"}
