"""The format of calls and answers: named fields, each a line "NAME LENGTH" and that many bytes."""

Fields = list[tuple[str, bytes]]


def pack(fields: Fields) -> bytes:
    return b"".join(b"%s %d\n%s" % (name.encode(), len(value), value) for name, value in fields)


def unpack(data: bytes) -> Fields:
    """Return the fields in the data. Raises ValueError if the data was cut short."""
    fields = []
    position = 0
    while position < len(data):
        start = data.index(b"\n", position) + 1
        name, length = data[position:start].split()
        position = start + int(length)
        if not start <= position <= len(data):
            raise ValueError("a field is cut short")
        fields.append((name.decode(), data[start:position]))
    return fields
