"""The format of calls and answers: named fields, each a line "NAME LENGTH" and that many bytes.

An answer closes with the field "end". A long one comes in parts, which close with "flush". The
client acts on a part only when it has all of it, so it can repeat a call whose first part was lost.
"""

Fields = list[tuple[str, bytes]]

# It rises when the server sends plans that an earlier client cannot carry out.
CLIENT_VERSION = 2
# A tunnel has no flow control. So a client on a node sends the field "acknowledges", and then one
# byte for each time that it has dealt with this many bytes of the answer.
ACKNOWLEDGED_BYTES = 1 << 17


def pack(fields: Fields) -> bytes:
    return b"".join(b"%s %d\n%s" % (name.encode(), len(value), value) for name, value in fields)


def unpack(data: bytes, max_fields: int = -1) -> Fields:
    """Return the fields in the data. Raises ValueError if it was cut short, or has too many."""
    fields, length = unpack_whole_fields(data, max_fields)
    if length < len(data):
        raise ValueError("a field is cut short, or there are too many")
    return fields


def unpack_whole_fields(data: "bytes | bytearray", max_fields: int = -1) -> "tuple[Fields, int]":
    """Return the whole fields at the start of the data, and how many bytes they take."""
    fields: Fields = []
    position = 0
    while len(fields) != max_fields and (start := data.find(b"\n", position) + 1):
        name, _, length = data[position:start].partition(b" ")
        end = start + int(length)
        if not start <= end <= len(data):
            break
        fields.append((name.decode(), bytes(data[start:end])))
        position = end
    return fields, position
