"""A row of videos on the report's page, and the script that plays each row in step."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

STYLE = """
.row { margin: 0 0 1.25rem; }
.row > p { margin: 0 0 .3rem; max-height: 4.2em; overflow-y: auto; white-space: pre-wrap; }
.strip { display: grid; grid-auto-flow: column; grid-auto-columns: min(var(--video-width), 40vw);
  gap: 0 .4rem; overflow-x: auto; margin-bottom: .3rem; }
.strip figure { display: grid; grid-row: span 2; grid-template-rows: subgrid; gap: .15rem;
  font-size: .87em; border-top: 4px solid #8886; }
.strip .best { border-color: var(--best); }
.strip .tied { border-color: var(--tied); }
.clip { position: relative; margin-bottom: 2px; }
.clip button { position: absolute; right: .2rem; bottom: .2rem; }
video { display: block; width: 100%; aspect-ratio: var(--video-shape); background: #8883; }
.controls { display: flex; gap: .6rem; max-width: 30rem; }
.controls button { min-width: 4.5rem; }
.controls input { flex: 1; min-width: 0; }
button { padding: .2rem .5rem; font: inherit; }
"""
# The script is the same on every page: users' text never enters it.
SCRIPT = """
const RESTART_GAP = 0.15;  // Seconds ahead at which the whole row seeks.
const SLOWING_GAP = 0.02;  // Seconds ahead at which one video slows down.
const activeRows = new Set();
const players = new Map();
let heard = null;

function hear(video) {
  for (const other of [heard, video].filter(Boolean)) {
    other.muted = other !== video;
    players.get(other).sound.textContent = other.muted ? "Listen" : "Mute";
  }
  heard = video;
}

function hasSound(video) {
  return video.mozHasAudio || video.webkitAudioDecodedByteCount > 0
    || video.audioTracks?.length > 0;
}

class Row {
  constructor(element) {
    this.inView = new Set();
    this.time = 0;
    this.aligned = false;
    this.button = element.querySelector(".controls button");
    this.slider = element.querySelector(".controls input");
    this.setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
    this.button.onclick = () => this.setPlaying(!this.playing);
    this.slider.oninput = () => {
      this.setPlaying(false);
      this.time = this.slider.value * (this.duration || 0);
    };
  }

  setPlaying(playing) {
    this.playing = playing;
    this.button.textContent = playing ? "Pause" : "Play";
    this.stop();
  }

  stop() {
    for (const video of this.inView) video.pause();
    this.aligned = false;
  }

  // The row waits for its slowest video. A shorter one holds its last frame until all have ended.
  advance() {
    const videos = [...this.inView].filter(video => !video.error);
    if (!videos.length) return;
    if (videos.some(video => video.seeking || video.readyState < video.HAVE_CURRENT_DATA)) {
      for (const video of videos) video.pause();
      return;
    }
    if (!this.aligned) {
      for (const video of videos) {
        video.currentTime = Math.min(this.time, video.duration);
        players.get(video).sound.hidden &&= !hasSound(video);
      }
      this.aligned = true;
      return;
    }
    this.duration = Math.max(...videos.map(video => video.duration));
    if (!this.playing) return;
    const running = videos.filter(video => !video.ended);
    this.time = running.length ? Math.min(...running.map(video => video.currentTime)) : 0;
    this.slider.value = this.time / this.duration;
    if (!running.length || running.some(video => video.currentTime - this.time > RESTART_GAP)) {
      this.stop();
      return;
    }
    for (const video of running) {
      const ahead = video.currentTime - this.time;
      video.playbackRate = ahead > SLOWING_GAP ? 1 - ahead / (2 * RESTART_GAP) : 1;
      if (video.paused) video.play().catch(error => this.refused(error));
    }
  }

  refused(error) {
    if (error.name === "NotAllowedError") this.setPlaying(false);
  }
}

// A video out of view has no source, so it takes neither memory nor a decoder.
function unload(video) {
  video.removeAttribute("src");
  video.load();
}

const observer = new IntersectionObserver(entries => {
  for (const {target: video, isIntersecting} of entries) {
    const {row, source} = players.get(video);
    if (isIntersecting && !row.inView.has(video)) {
      video.src = source;
      row.inView.add(video);
      row.stop();
      activeRows.add(row);
    } else if (!isIntersecting && row.inView.delete(video)) {
      unload(video);
      if (!row.inView.size) activeRows.delete(row);
    }
  }
});

for (const element of document.querySelectorAll(".row")) {
  const row = new Row(element);
  element.querySelector(".controls").style.display = "";
  for (const video of element.querySelectorAll("video")) {
    const sound = video.nextElementSibling;
    sound.onclick = () => hear(video === heard ? null : video);
    players.set(video, {row, sound, source: video.getAttribute("src")});
    unload(video);
    video.controls = false;
    video.preload = "auto";
    video.onclick = row.button.onclick;
    observer.observe(video);
  }
}

// A hidden page gets no frames, so nothing would keep its videos in step.
document.onvisibilitychange = () => activeRows.forEach(row => row.stop());
(function onFrame() {
  for (const row of activeRows) row.advance();
  requestAnimationFrame(onFrame);
})();
"""
_CONTROLS = (
    '<div class="controls" style="display: none"><button>Pause</button>'
    '<input type="range" max="1" step="0.001" value="0" aria-label="Time"></div>'
)


class Column(NamedTuple):
    """The videos of one model, which stand one above the other."""

    label: str
    links: Sequence[str]
    remark: str = ""
    status: str = ""  # as in the verdict, for the colour


def row(title: str, columns: Sequence[Column]) -> str:
    """A column without videos is left out."""
    figures = "".join(_figure(column) for column in columns if column.links)
    strip = f'<div class="strip" tabindex="0">{figures}</div>'
    return f'<section class="row"><p dir="auto">{escape(title)}</p>{strip}{_CONTROLS}</section>'


def _figure(column: Column) -> str:
    clips = "".join(
        f'<div class="clip"><video controls muted playsinline preload="none" src="{escape(link)}">'
        "</video><button hidden>Listen</button></div>"
        for link in column.links
    )
    label = f'<a href="{escape(column.links[0])}">{escape(column.label)}</a>'
    caption = f"<figcaption>{label}<small>{escape(column.remark)}</small></figcaption>"
    return f'<figure class="{escape(column.status)}">{caption}<div>{clips}</div></figure>'
