// A reply as tokens, each coloured by how unlikely the model found it.

import { $, element } from "./dom.js";

const chanceOf = (token) => Math.exp(token.logprob);
const percent = (chance) => (chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

export function addToken(reply, token) {
  const tokens = $(".tokens", reply), node = element("span", "token", token.token.replaceAll("\n", "↵"));
  node.classList.toggle("special", !token.bytes);
  node.classList.toggle("forced", Boolean(token.forced));
  node.style.setProperty("--doubt", 1 - chanceOf(token));
  node.title = token.forced ? "From the calculator" : percent(chanceOf(token));
  node.role = "button";
  node.tabIndex = tokens.firstChild ? -1 : 0; // Tab stops once in a reply, not at each token
  node.onfocus = () => {
    for (const other of tokens.querySelectorAll('[tabindex="0"]')) {
      other.tabIndex = -1;
      other.classList.remove("selected");
    }
    node.tabIndex = 0;
    node.classList.add("selected");
    showOdds($(".odds", reply), token);
    node.scrollIntoView({ block: "nearest" }); // its margin keeps it clear of the panel
  };
  tokens.append(node);
  if (token.token.includes("\n")) tokens.append(element("br", ""));
}

function showOdds(panel, taken) {
  const isTaken = (token) => token.token === taken.token;
  const rows = [...taken.top_logprobs, ...(taken.top_logprobs.some(isTaken) ? [] : [taken])].map((token) => {
    const bar = element("span", "bar");
    bar.style.setProperty("--chance", chanceOf(token));
    return element("li", isTaken(token) ? "taken" : "", element("code", "", visible(token.token)), bar, percent(chanceOf(token)));
  });
  const title = taken.forced ? "The calculator wrote this token. The model's own guesses:" : "The model's odds for this place";
  panel.replaceChildren(element("p", "", title), element("ol", "", ...rows));
  panel.hidden = false;
}

export function moveAmongTokens(event) {
  const all = [...event.currentTarget.querySelectorAll(".token")], at = all.indexOf(event.target);
  const next = { ArrowLeft: all[at - 1], ArrowRight: all[at + 1], Home: all[0], End: all.at(-1) };
  if (!(event.key in next)) return;
  event.preventDefault();
  next[event.key]?.focus();
}
