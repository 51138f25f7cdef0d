// The lint rules that keep a statement to one job. `deno lint --fix` splits declarations by itself.

type Context = Deno.lint.RuleContext;

/** Whether `node` is the first or the last clause of a `for` loop. */
function isLoopClause(node: Deno.lint.VariableDeclaration | Deno.lint.AssignmentExpression): boolean {
  const parent = node.parent as Deno.lint.Node;
  return parent.type === "ForStatement" && parent.test !== node;
}

function oneVariable(context: Context): Deno.lint.LintVisitor {
  return {
    VariableDeclaration(node): void {
      if (node.declarations.length === 1) return;
      const exported = (node.parent as Deno.lint.Node).type === "ExportNamedDeclaration" ? "export " : "";
      const split = node.declarations.map((each) => `${node.kind} ${context.sourceCode.getText(each)};`);
      const isFixable = !isLoopClause(node) && context.sourceCode.getCommentsInside(node).length === 0;
      context.report({
        node,
        message: "Declare one variable in a statement.",
        fix: isFixable ? (fixer) => fixer.replaceText(node, split.join(`\n${exported}`)) : undefined,
      });
    },
  };
}

function noInnerAssignment(context: Context): Deno.lint.LintVisitor {
  return {
    AssignmentExpression(node): void {
      if ((node.parent as Deno.lint.Node).type === "ExpressionStatement" || isLoopClause(node)) return;
      context.report({ node, message: "Assign in a statement of its own, not inside an expression." });
    },
  };
}

function noNestedConditional(context: Context): Deno.lint.LintVisitor {
  return {
    "ConditionalExpression > ConditionalExpression"(node: Deno.lint.Node): void {
      context.report({ node, message: "Write nested conditionals as `if` statements." });
    },
  };
}

function noCommaOperator(context: Context): Deno.lint.LintVisitor {
  return {
    SequenceExpression(node): void {
      context.report({ node, message: "Write a statement for each step, with no comma operator." });
    },
  };
}

const plugin: Deno.lint.Plugin = {
  name: "style",
  rules: {
    "one-variable": { create: oneVariable },
    "no-inner-assignment": { create: noInnerAssignment },
    "no-nested-conditional": { create: noNestedConditional },
    "no-comma-operator": { create: noCommaOperator },
  },
};

export default plugin;
