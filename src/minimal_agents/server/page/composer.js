// The box for a message, with a draft and attachments for each session.

import { attempt, connection, linkTo, pathOf, post } from "./api.js";
import { byId, h, redraw } from "./dom.js";
import { listPoller } from "./list.js";
import { button, icon, iconButton } from "./parts.js";
import { word } from "./words.js";

const PICTURE_SIDE = 2048; // pixels. Models see no more than this
const SMALL_PICTURE = 2 ** 19; // bytes. Such a PNG is sent as it is, so that its text stays sharp
const MAX_FILE_MIB = 20;
const MAX_ATTACHMENTS = 10;

export const hasTouchKeyboard = matchMedia("(pointer: coarse)").matches;
const drafts = new Map(); // by session. A new session's id is ""
let sending = Promise.resolve(); // messages go one at a time, in order

function draftOf(id) {
  if (!drafts.has(id)) drafts.set(id, { id, text: "", files: [], ...JSON.parse(localStorage.getItem(`draft ${id}`)) });
  return drafts.get(id);
}

function save({ id, text, unsent, answers }) {
  try {
    text ? localStorage.setItem(`draft ${id}`, JSON.stringify({ text, unsent, answers })) : localStorage.removeItem(`draft ${id}`);
  } catch {
    connection.notice = word("draftTooLong");
  }
}

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });

// Drawing a photo again makes it small and upright, and leaves out where it was taken.
async function shrunk(file, bitmap) {
  const scale = Math.min(1, PICTURE_SIDE / Math.max(bitmap.width, bitmap.height));
  if (file.type === "image/png" && scale === 1 && file.size <= SMALL_PICTURE) return file;
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.85 });
}

async function attachment(file) {
  const bitmap = file.type.startsWith("image/") && (await createImageBitmap(file).catch(() => null));
  if (!bitmap && file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(word("fileTooLarge", file.name, MAX_FILE_MIB));
  return { name: file.name, isPicture: Boolean(bitmap), url: await dataUrl(bitmap ? await shrunk(file, bitmap) : file) };
}

export function attach(session, files) {
  const [draft, chosen] = [draftOf(session.id), [...files]];
  draft.reading = attempt(async () => {
    await draft.reading;
    for (const file of chosen) {
      if (draft.files.length === MAX_ATTACHMENTS) throw new Error(word("tooMany", MAX_ATTACHMENTS));
      draft.files.push(await attachment(file));
    }
  }).then(() => chosen.length && byId("message")?.focus());
}

// What is sent while the model's own question waits is the answer. Such a question guards no action.
const askedInWords = (session) => session.status.pending.find((asked) => asked.kind === "question" && asked.tool === "ask_user");

async function deliver(draft, text, files, whenBusy, asked) {
  const content = ({ url }) => url.slice(url.indexOf(",") + 1);
  const parts = [text];
  for (const file of files.filter((one) => !one.isPicture)) parts.push((await post("page/files", { name: file.name, data: content(file) })).text);
  const body = { text: parts.filter(Boolean).join("\n\n"), images: files.filter((one) => one.isPicture).map(content) };
  if (asked && body.images.length) throw new Error(word("noPictureInAnswer"));
  if (asked) return post(`${pathOf(draft.id)}/approve`, { seq: asked.seq, text: body.text });
  // A message keeps its key until it is accepted, so that sending it again starts one run.
  const same = JSON.stringify([body.text, body.images.map((image) => image.length)]);
  if (draft.unsent?.same !== same) draft.unsent = { same, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  save({ ...draft, text });
  const headers = { "Idempotency-Key": draft.unsent.key };
  return draft.id ? post(`${pathOf(draft.id)}/input`, { ...body, when_busy: whenBusy }, headers) : post("sessions", body, headers);
}

function setText(draft, text) {
  draft.text = text;
  const box = byId("message");
  if (box?.dataset.session === draft.id) box.value = text;
}

// The box is emptied at once. If the message is not accepted, it comes back.
async function send(session, whenBusy) {
  const [draft, asked] = [draftOf(session.id), whenBusy === "answer" && askedInWords(session)];
  await draft.reading;
  if (!draft.text.trim() && !draft.files.length) return;
  if (asked && draft.text && draft.answers !== asked.seq) {
    [draft.answers, connection.notice] = [asked.seq, word("askedMeanwhile")];
    return redraw();
  }
  const [text, files] = [draft.text.trim(), draft.files.splice(0)];
  setText(draft, "");
  session.wantsEnd = true;
  redraw();
  sending = sending.then(async () => {
    const accepted = await attempt(() => deliver(draft, text, files, whenBusy, asked));
    if (accepted) draft.unsent = undefined;
    else (setText(draft, [text, draft.text].filter(Boolean).join("\n\n")), draft.files.unshift(...files));
    if (accepted && !draft.id) {
      save({ id: "" });
      drafts.delete("");
      drafts.set((draft.id = accepted.id), draft);
      if (byId("message")?.dataset.session === "") {
        history.pushState(null, "", linkTo(accepted.id));
        dispatchEvent(new Event("hashchange")); // at once, so that the next key goes to the new draft
      }
    } else if (accepted && session.id) session.poller.now();
    save(draft);
    listPoller.now();
    redraw();
  });
}

function chip(draft, file) {
  const remove = () => (draft.files.splice(draft.files.indexOf(file), 1), redraw(), byId("message").focus());
  const look = file.isPicture ? h("img", { src: file.url, alt: "" }) : icon("file");
  return h("span.chip", look, h("span", file.name), iconButton("", "close", word("remove", file.name), remove));
}

// Call it after the session has changed. The box itself stays, and with it the keyboard's focus.
export const showDraft = (session) => setText(draftOf(session.id), draftOf(session.id).text);

export function composer(session) {
  const draft = draftOf(session.id);
  const { isBusy, canSteer } = session;
  const usually = askedInWords(session) ? "answer" : canSteer ? "steer" : "queue";
  const box = {
    rows: 1,
    "data-session": session.id,
    "aria-label": word("message"),
    placeholder: word(usually === "answer" ? "words" : session.isRunning ? "steerHint" : canSteer ? "insteadHint" : isBusy ? "queueHint" : "message"),
    oninput({ target }) {
      if (!draft.text) draft.answers = askedInWords(session)?.seq; // the question that was shown when it was begun
      draft.text = target.value;
      save(draft);
    },
    onpaste({ clipboardData: pasted }) {
      if (!pasted.types.includes("text/plain")) attach(session, pasted.files); // copied cells come with a picture of them
    },
    onkeydown(event) {
      const composing = event.isComposing || event.keyCode === 229; // Enter also ends Chinese input
      if (event.key !== "Enter" || event.shiftKey || composing || hasTouchKeyboard) return;
      event.preventDefault();
      if (!event.repeat) send(session, event.altKey ? "queue" : usually);
    },
  };
  const onchange = ({ target }) => (attach(session, target.files), (target.value = ""));
  const sendAs = (whenBusy) => () => (send(session, whenBusy), hasTouchKeyboard || byId("message").focus());
  return h(
    "div#composer",
    draft.files.length > 0 && h("div.chips", draft.files.map((file) => chip(draft, file))),
    h("textarea#message", box),
    h(
      "div.tools",
      h("input#files", { type: "file", multiple: true, hidden: true, onchange }),
      iconButton("#attach", "attach", word("attach"), () => byId("files").click()),
      h("small.keys", word(canSteer ? "busyKeys" : "keys")),
      isBusy && button("#stop", [icon("stop"), word("stop")], () => (byId("message").focus(), session.act("cancel"))),
      (canSteer || usually === "answer") && button("#queue", word("queue"), sendAs("queue")),
      button("#send.primary", word("send"), sendAs(usually)),
    ),
  );
}
