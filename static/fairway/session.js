// The browser's side of a session. portal/client/session.py describes the protocol.

const [HELLO, RECEIVED, NOTE, DATA, , WRITTEN, REPLACED] = Array(7).keys();
const HEADER = 9, KEYBOARD = 0, SCREEN = 1, WINDOW = 1 << 20, CHUNK = 1 << 15;

function join(one, other) {
  const both = new Uint8Array(one.length + other.length);
  both.set(one);
  both.set(other, one.length);
  return both;
}

function frame(kind, channel, data) {
  const header = new DataView(new ArrayBuffer(HEADER));
  header.setUint8(0, kind);
  header.setUint32(1, channel);
  header.setUint32(5, data.length);
  return join(new Uint8Array(header.buffer), data);
}

function count(number) {
  const view = new DataView(new ArrayBuffer(8));
  view.setBigUint64(0, BigInt(number));
  return new Uint8Array(view.buffer);
}

const numberIn = (data) => Number(new DataView(data.buffer, data.byteOffset).getBigUint64(0));

// The callbacks in `on`: begin() when the session host does not know this page, greeted() on each connection,
// note(note), output(bytes, done), replaced() and closed().
export class Session {
  #name = crypto.getRandomValues(new Uint8Array(8));
  #hostName = "";
  #unconfirmed = [];
  #confirmed = 0;
  #received = 0;
  #sendWindow = WINDOW;
  #typed = new Uint8Array();
  #shown = 0;
  #socket = null;
  isGreeted = false;

  constructor(url, on) {
    this.url = url;
    this.on = on;
  }

  get isConnected() {
    return this.#socket !== null;
  }

  connect() {
    const socket = (this.#socket = new WebSocket(this.url));
    let incoming = new Uint8Array();
    socket.binaryType = "arraybuffer";
    socket.onopen = () => socket.send(frame(HELLO, 0, join(count(this.#received), this.#name)));
    socket.onmessage = ({ data }) => (incoming = this.#takeFrames(join(incoming, new Uint8Array(data))));
    socket.onclose = () => {
      this.disconnect();
      this.on.closed();
    };
  }

  disconnect() {
    if (this.#socket) {
      this.#socket.onmessage = this.#socket.onclose = null;
      this.#socket.close();
    }
    this.#socket = null;
    this.isGreeted = false;
  }

  sendNote(note) {
    this.#send(NOTE, 0, new TextEncoder().encode(JSON.stringify(note)));
  }

  type(bytes) {
    this.#typed = bytes.length ? join(this.#typed, bytes) : this.#typed;
    while (this.#typed.length && this.#sendWindow > 0) {
      const chunk = this.#typed.subarray(0, CHUNK);
      this.#typed = this.#typed.subarray(CHUNK);
      this.#sendWindow -= chunk.length;
      this.#send(DATA, KEYBOARD, chunk);
    }
  }

  #send(kind, channel, data) {
    this.#unconfirmed.push(frame(kind, channel, data));
    if (this.isGreeted) this.#socket.send(this.#unconfirmed.at(-1));
  }

  #takeFrames(bytes) {
    const before = this.#received;
    while (bytes.length >= HEADER && this.#socket) {
      const end = HEADER + new DataView(bytes.buffer, bytes.byteOffset).getUint32(5);
      if (bytes.length < end) break;
      this.#take(bytes[0], bytes.subarray(HEADER, end));
      bytes = bytes.subarray(end);
    }
    if (this.#received !== before) this.#socket?.send(frame(RECEIVED, 0, count(this.#received)));
    return bytes;
  }

  #take(kind, data) {
    if (kind === HELLO) return this.#greet(numberIn(data), data.subarray(8).join());
    if (kind === RECEIVED) return this.#confirm(numberIn(data));
    if (kind === REPLACED) {
      this.disconnect();
      return this.on.replaced();
    }
    this.#received += 1;
    if (kind === NOTE) this.on.note(JSON.parse(new TextDecoder().decode(data)));
    if (kind === DATA) this.#show(data);
    if (kind === WRITTEN) {
      this.#sendWindow += numberIn(data);
      this.type([]);
    }
  }

  // The session host sends only a window beyond what has been shown, so a flood of output waits on the node.
  #show(data) {
    const hostName = this.#hostName;
    this.on.output(data, () => {
      if (hostName !== this.#hostName || (this.#shown += data.length) < CHUNK / 2) return;
      this.#send(WRITTEN, SCREEN, count(this.#shown));
      this.#shown = 0;
    });
  }

  #greet(hostReceived, name) {
    if (name !== this.#hostName) {
      this.#hostName = name;
      [this.#unconfirmed, this.#typed, this.#sendWindow] = [[], new Uint8Array(), WINDOW];
      this.#confirmed = this.#received = this.#shown = 0;
      this.on.begin();
    }
    this.#confirm(hostReceived);
    this.isGreeted = true;
    for (const waiting of this.#unconfirmed) this.#socket.send(waiting);
    this.on.greeted();
  }

  #confirm(hostReceived) {
    this.#confirmed += this.#unconfirmed.splice(0, hostReceived - this.#confirmed).length;
  }
}
