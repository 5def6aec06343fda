name: math_tutor
description: Works out a sum and explains it. 计算并讲解数学题。
prompt: |
  Give the calculator's result, then explain it in one sentence.
  {input}
tools: [calculator]
